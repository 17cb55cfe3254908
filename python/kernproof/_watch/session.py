"""One watch: it decides about each call that the hooks see, and asks the judge."""

import contextlib
import functools
import os
import sys
import threading
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import torch

from .._arrays import Raw, to_torch
from .._check import Verdict
from .._floors import require_torch
from .._judge import Judge, Message, question
from . import hooks, sampling
from .findings import Call, Findings
from .hooks import Place
from .patches import Function
from .reading import NotJudged, Reader, Reading, Tensors
from .sampling import Part
from .tree import Tree

File = str | os.PathLike[str] | None
# A call is judged at once if it is this many times further from its estimate than any that passed.
SUSPICION = 2.0


class Watch(Findings):
    """Judges the calls of a model while it runs, each on its own inputs.

        with kernproof.watch(model) as seen:
            model.generate(...)
        assert seen.first_wrong is None, seen

    model: a torch module. Without one, every module is watched.
    everything: judges every call whole, however long that takes. By default calls are sampled.
    precision: declares arithmetic that cannot be measured, such as {"accumulator": "f16"}.
    save: the folder for a tensor file of each wrong call, or None for no files.
    jsonl, junit, markdown, html: the reports to write.
    quiet: prints nothing. By default the first wrong call and the summary go to stderr.
    """

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        *,
        everything: bool = False,
        precision: Mapping[str, Any] | None = None,
        save: File = "kernproof-watch",
        jsonl: File = None,
        junit: File = None,
        markdown: File = None,
        html: File = None,
        quiet: bool = False,
    ) -> None:
        if model is not None and not isinstance(model, torch.nn.Module):
            raise ValueError(f"`model` is a {type(model).__name__}; expected a torch.nn.Module")
        require_torch()
        super().__init__()
        files = {"save": save, "jsonl": jsonl, "junit": junit, "markdown": markdown, "html": html}
        self._flags = [f"--{flag}={os.fspath(path)}" for flag, path in files.items() if path]
        self._everything, self._quiet = everything, quiet
        self._declared = dict(precision or {})
        self._only = None if model is None else Tree(model)
        self._trees: weakref.WeakKeyDictionary[torch.nn.Module, Tree] = weakref.WeakKeyDictionary()
        self._judge: Judge | None = None
        self._lock = threading.RLock()
        self._number = 0
        self._is_looking = True
        self._asides: set[str] = set()
        self._bare_calls: Counter[str] = Counter()
        self._precisions: dict[Hashable, Any] = {}
        self._passed_at: dict[Hashable, float] = {}
        """The largest distance from the estimate that passed, by module and by kernel."""
        self._is_right: dict[Hashable, bool] = {}
        """The last verdict of each module that has had one."""
        self._misread: dict[Hashable, str] = {}

    def __enter__(self) -> "Watch":
        if self._judge:
            raise ValueError("a watch runs once; call kernproof.watch again")
        self._judge = Judge(*self._flags)
        try:
            one = {"x": torch.ones(1, 1, dtype=torch.float32, device="cpu")}
            request, tensors = question("expect", "rms_norm", one, {}, {}, self._declared)
            self._judge.ask(request, *tensors)
        except ValueError:
            # The declared precision is not a legal one.
            self._judge.close()
            raise
        self._clock = sampling.Clock()
        hooks.start(self)
        return self

    def __exit__(self, *raised: Any) -> None:
        assert self._judge
        if not hooks.is_active(self):
            # This is a fork of the process that was watched.
            return
        hooks.stop(self)
        if not self._quiet:
            print(f"\nkernproof watch\n{self}", file=sys.stderr)
        with self._lock, contextlib.closing(self._judge):
            if self._judge.is_open:
                self._judge.ask({"ask": "finish"})
        for reason in self._asides:
            warnings.warn(f"kernproof: {reason}, so those calls were not judged", stacklevel=2)

    def outermost(self, module: torch.nn.Module) -> Place | None:
        """The place of a module that no other has called. None if it is not watched."""
        if self._only is None and module not in self._trees:
            self._trees[module] = Tree(module)
        tree = self._only or self._trees[module]
        if (name := tree.name(module)) is None:
            return None
        if tree.enter(module):
            # Whole steps are skipped, so that the first wrong call of a step is never passed over.
            self._is_looking = self._clock.allows_looking()
        return Place(self, tree, name, tree.step)

    def inside(self, outer: Place, module: torch.nn.Module) -> Place:
        name = outer.tree.name(module) or f"{outer.name}.{type(module).__name__}"
        return Place(self, outer.tree, name, outer.step)

    def outside_modules(self, function: str) -> Place:
        """Each call of such a function counts as a step."""
        self._is_looking = self._clock.allows_looking()
        self._bare_calls[function] += 1
        return Place(self, None, function, self._bare_calls[function] - 1)

    def step_aside(self, module: str, reason: str) -> None:
        self._asides.add(reason)
        self.note(Place(self, None, module, 0), "any operation", reason)

    def note(self, place: Place, op: str, reason: str) -> None:
        """Lists a call that cannot be judged. The reports name each module once for each reason."""
        with self._lock:
            self._number += 1
            if self._add_unjudged(place.name, op, reason) and self._judge and self._judge.is_open:
                request = {"ask": "unsupported", "id": self._id(place, op), "op": op}
                with contextlib.suppress(ValueError, RuntimeError):
                    self._judge.ask(request | {"reason": reason})

    def skips(self, place: Place, op: str) -> bool:
        """Whether the call is in a step that there is no time for."""
        if self._is_looking or self._everything or (place.name, op) not in self._is_right:
            return False
        self._counts[op, "not sampled"] += 1
        self._number += 1
        return True

    def before(
        self, place: Place, reader: Reader, function: Function, args: Any, kwargs: Any
    ) -> Callable[[Any], None] | None:
        """Returns what takes the call's result, or None if the call cannot be judged."""
        with self._guarded(place, reader.op):
            reading = reader.read(function, *args, **kwargs)
            if reading.kernel in self._misread:
                raise NotJudged(self._misread[reading.kernel])
            return functools.partial(self._after, place, reading)
        self._is_right.setdefault((place.name, reader.op), True)
        return None

    @contextlib.contextmanager
    def _guarded(self, place: Place, op: str) -> Any:
        """Times the work of watching, and keeps its errors from the model."""
        with self._lock:
            start, is_first = time.perf_counter(), (place.name, op) not in self._is_right
            try:
                yield
            except (NotJudged, ValueError) as refusal:
                self.note(place, op, str(refusal))
            except Exception as error:
                self.note(place, op, f"{type(error).__name__}: {error}".splitlines()[0])
            seconds = time.perf_counter() - start
            self._clock.spent += seconds
            self._clock.on_first_calls += seconds if is_first else 0

    def _after(self, place: Place, reading: Reading, result: Any) -> None:
        with self._guarded(place, reading.op):
            site, kind = (place.name, reading.op), self._kind(reading)
            outputs = reading.outputs(result)
            distance = None if self._everything else sampling.distance(reading, outputs)
            usual = self._passed_at.get(site, self._passed_at.get(kind, 0.0))
            is_suspect = distance is not None and distance.size > SUSPICION * usual
            # A module that is known to be wrong must not use up the time of the others.
            is_urgent = site not in self._is_right or (is_suspect and self._is_right[site])
            allows = self._clock.allows_judging if distance else self._clock.allows_looking
            if not (self._everything or is_urgent or allows() or self._clock.draws(reading.op)):
                self._counts[reading.op, "not sampled"] += 1
                self._number += 1
                return
            self._is_right.setdefault(site, True)
            is_whole = self._everything or is_suspect
            call, part = self._judge_call(place, reading, outputs, is_whole, distance)
            self._is_right[site] = call.verdict.ok
            if call.verdict.ok and distance and not part.columns:
                for key in site, kind:
                    self._passed_at[key] = max(self._passed_at.get(key, 0.0), distance.size)
            if not call.verdict.ok and not self.first_wrong and not self._quiet:
                print(f"kernproof watch: a wrong call in {call}", file=sys.stderr, flush=True)
            self._add(call)

    def _judge_call(
        self,
        place: Place,
        reading: Reading,
        outputs: Tensors,
        is_whole: bool,
        distance: sampling.Distance | None,
    ) -> tuple[Call, Part]:
        """A failure of a part only leads to the whole call being judged."""
        assert self._judge
        self._number += 1
        watched = {"id": self._id(place, reading.op), "focus": distance and distance.token}
        reply = None
        if not is_whole:
            part = sampling.routine_part(reading, outputs, self._number + place.step)
            most = sampling.ROUTINE_TOKENS.get(reading.op)
            reply = self._ask(reading, part, watched | {"max_tokens": most})
        if not reply or not reply["ok"]:
            part = sampling.whole(reading, outputs)
            reply = self._ask(reading, part, watched, can_rerun=reading.rerun is not None)
        file = None
        if reply["ok"]:
            self._keep_precision(reading, reply["precision"])
        else:
            self._rule_out_misreading(reading, reply)
            try:
                file = self._judge.ask({"ask": "accuse"})[0]["file"]
            except ValueError as error:
                reply["text"] += f"\n    it was not saved: {error}"
        verdict = Verdict(reply["ok"], reply["causes"], reply["text"])
        return Call(place.name, place.step, reading.op, verdict, file and Path(file)), part

    def _rule_out_misreading(self, reading: Reading, wrong: Message) -> None:
        if reading.stock is None:
            return
        try:
            outputs = reading.outputs(reading.stock())
        except Exception:
            # The library's code does not run on the CPU, so it shows nothing.
            return
        part = sampling.whole(reading, outputs)
        reply = self._ask(reading, part, {}, precision=wrong["precision"])
        if not reply["ok"]:
            causes = "".join(f" ({cause})" for cause in reply["causes"][:1])
            reason = f"the library's own code for it differs from `{reading.op}` too{causes}"
            raise NotJudged(self._misread.setdefault(reading.kernel, reason))

    def _ask(
        self,
        reading: Reading,
        part: Part,
        watched: Message,
        can_rerun: bool = False,
        precision: Any = None,
    ) -> Message:
        assert self._judge
        if not self._judge.is_open:
            raise NotJudged("the judging process has ended")
        declared = reading.precision | self._declared
        precision = precision or self._precisions.get(self._kind(reading), declared)
        watched = watched | {"can_rerun": can_rerun, "tokens": part.tokens, "columns": part.columns}
        call = reading.op, part.inputs, part.outputs, reading.params, precision
        request, tensors = question("judge", *call, watched=watched)
        return self._judge.ask(request, *tensors, rerun=functools.partial(_rerun, reading))[0]

    def _keep_precision(self, reading: Reading, precision: Any) -> None:
        """Probes take dozens of calls, so what they found serves the kernel's later calls."""
        if precision and precision != self._precisions.get(kind := self._kind(reading)):
            self._precisions[kind] = precision
            declared = reading.precision | self._declared
            if found := {key: value for key, value in precision.items() if key not in declared}:
                name = getattr(reading.kernel, "__name__", reading.kernel)
                dtype = str(kind[-1]).removeprefix("torch.")
                self._measured[f"{reading.op} by {name} in {dtype}"] = found

    def _kind(self, reading: Reading) -> tuple[Hashable, ...]:
        return reading.op, reading.kernel, next((x.dtype for x in reading.inputs.values()), None)

    def _id(self, place: Place, op: str) -> str:
        return f"{op}/{place.name}/step{place.step}/call{self._number}"


def _rerun(reading: Reading, order: Message, received: dict[str, Raw]) -> torch.Tensor | None:
    assert reading.rerun
    try:
        inputs = {}
        for name, tensor in received.items():
            own = reading.inputs[name]
            inputs[name] = to_torch(tensor).to(own.device, own.dtype)
        with torch.no_grad():
            output = reading.rerun(inputs, order["params"])[order["output"]]
        return output.reshape(-1, output.shape[-1])[order["row"]].double()
    except Exception:
        # A kernel may refuse what a probe asks for. That probe then measures nothing.
        return None
