"""Sees the calls of modules and of known functions, and hands them to the watch in charge.

Nothing is attached to the model itself, since PyTorch leaves its fast paths where it finds a hook.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from .._hub import is_function
from .patches import Function, OnImport, Patches
from .readers import FUNCTIONS, PLANS, attention, modules, recurrent, rope
from .reading import Reader

if TYPE_CHECKING:
    from .session import Watch

TRANSFORMERS = "transformers.modeling_utils"
COMPILED = "watch steps aside under torch.compile"
CAPTURED = "watch steps aside while a graph is captured or traced"


@dataclass
class Place:
    """The module that is running."""

    watch: "Watch"
    tree: Any
    name: str
    step: int
    has_attended: bool = False
    has_called: bool = False
    """It has called another module, or a function that is watched."""


class _Thread(threading.local):
    place: Place | None = None
    is_elsewhere = False
    """A module is running that no watch knows."""
    is_busy = False
    """A call is being watched, so the calls within it are not."""


class _Compiler:
    """Compiled code sets this each time that it runs, as it does any attribute."""

    has_traced = False


_THREAD, _COMPILER = _Thread(), _Compiler()
_ACTIVE: list["Watch"] = []
_PATCHES = Patches()
_LOCK = threading.Lock()
_GLOBAL_PRE_HOOKS = torch.nn.modules.module._global_forward_pre_hooks


def start(watch: "Watch") -> None:
    with _LOCK:
        _ACTIVE.append(watch)
        if len(_ACTIVE) > 1:
            return
        _COMPILER.has_traced = False
        _PATCHES.wrap(torch.nn.Module, "__call__", _wrap_module_call)
        for name in _LIBRARIES & sys.modules.keys():
            _wrap_library(sys.modules[name])
        _PATCHES.wrap_aliases()
        sys.meta_path.insert(0, _ON_IMPORT)


def stop(watch: "Watch") -> None:
    with _LOCK:
        if _COMPILER.has_traced:
            watch.step_aside("a compiled function", COMPILED)
        _ACTIVE.remove(watch)
        if not _ACTIVE:
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not _ON_IMPORT]
            _PATCHES.close()


def is_active(watch: "Watch") -> bool:
    return watch in _ACTIVE


def wrap_modelling_code(module: torch.nn.Module) -> None:
    """Each model of transformers has its own functions for RoPE and recurrences."""
    for kind in type(module).__mro__:
        source = sys.modules.get(kind.__module__)
        if kind.__module__.startswith("transformers.models."):
            readers = {rope.NAME: rope.reader(source), **recurrent.IN_MODELLING_CODE}
            for name in readers.keys() & vars(source).keys():
                _PATCHES.wrap(source, name, functools.partial(wrap, readers[name]))


def wrap(reader: Reader, function: Function) -> Function:
    @functools.wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            _COMPILER.has_traced = True
        elif _ACTIVE and not _THREAD.is_busy and not _THREAD.is_elsewhere:
            name = getattr(function, "__name__", type(function).__name__)
            place = _THREAD.place or _ACTIVE[-1].outside_modules(name)
            place.has_attended |= reader.op == "attention"
            place.has_called = True
            return _observe(place, reader, function, args, kwargs)
        return function(*args, **kwargs)

    return watched


def _wrap_library(library: ModuleType) -> None:
    if library.__name__ == TRANSFORMERS:
        _PATCHES.wrap(library.AttentionInterface, "get_interface", _wrap_attention_lookup)
    for path, reader in FUNCTIONS.get(library.__name__, {}).items():
        owner, _, name = path.rpartition(".")
        if owner := getattr(library, owner, None) if owner else library:  # type: ignore[assignment]
            _PATCHES.wrap(owner, name, functools.partial(wrap, reader))
    for path, remember in PLANS.get(library.__name__, {}).items():
        owner, _, name = path.rpartition(".")
        if hasattr(library, owner):
            _PATCHES.wrap(getattr(library, owner), name, remember)


def _wrap_attention_lookup(lookup: Function) -> Function:
    """Every implementation passes through here: eager, custom, and those of the hub."""

    @functools.wraps(lookup)
    def get_interface(self: Any, name: str, default: Function) -> Function:
        found: Function = lookup(self, name, default)
        if torch.compiler.is_compiling():
            return found
        return wrap(attention.of_transformers(name, default), found)

    return get_interface


def _wrap_module_call(call: Function) -> Function:
    @functools.wraps(call)
    def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            _COMPILER.has_traced = True
        elif _ACTIVE and not _THREAD.is_busy and not is_function(module):
            return _enter(call, module, args, kwargs)
        return call(module, *args, **kwargs)

    return __call__


def _enter(call: Function, module: Any, args: Any, kwargs: Any) -> Any:
    outer, was_elsewhere = _THREAD.place, _THREAD.is_elsewhere
    if outer:
        outer.has_called = True
        place: Place | None = outer.watch.inside(outer, module)
    else:
        # A compiled model is a wrapper around the one that a watch may have been given.
        own = getattr(module, "_orig_mod", module)
        place = next(filter(None, (watch.outermost(own) for watch in reversed(_ACTIVE))), None)
    _THREAD.place, _THREAD.is_elsewhere = place, place is None
    try:
        if _is_compiled(module):
            return _run_compiled(place, call, module, args, kwargs)
        if place is None:
            return call(module, *args, **kwargs)
        if reader := modules.reader(module):
            is_hooked = module._forward_pre_hooks or _GLOBAL_PRE_HOOKS
            observe = _observe_after_hooks if is_hooked else _observe
            return observe(place, reader, call, (module, *args), kwargs)
        result = call(module, *args, **kwargs)
        if reason := modules.blind_spot(module, place.has_attended, place.has_called):
            place.watch.note(place, type(module).__name__, reason)
        if outer:
            outer.has_attended |= place.has_attended
        return result
    finally:
        _THREAD.place, _THREAD.is_elsewhere = outer, was_elsewhere


def _is_compiled(module: Any) -> bool:
    is_wrapper = "_orig_mod" in module._modules
    has_compiled_forward = hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    return is_wrapper or has_compiled_forward or module._compiled_call_impl is not None


def _run_compiled(place: Place | None, call: Function, module: Any, args: Any, kwargs: Any) -> Any:
    if place:
        place.watch.step_aside(place.name, COMPILED)
    with _PATCHES.lifted():
        return _unwatched(call, module, *args, **kwargs)


def _observe(place: Place, reader: Reader, function: Function, args: Any, kwargs: Any) -> Any:
    finish = _before(place, reader, function, args, kwargs)
    if finish is None:
        # A function within it may be one that can be judged.
        return function(*args, **kwargs)
    result = _unwatched(function, *args, **kwargs)
    _unwatched(finish, result)
    return result


def _observe_after_hooks(
    place: Place, reader: Reader, call: Function, args: Any, kwargs: Any
) -> Any:
    """A hook may change a module's arguments, so they are read by one more that comes last."""
    thread, pending = threading.get_ident(), []

    def read(module: Any, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == thread:
            pending.append(_before(place, reader, call, (module, *args), kwargs))

    with args[0].register_forward_pre_hook(read, with_kwargs=True):
        result = _unwatched(call, *args, **kwargs)
    for finish in filter(None, pending):
        _unwatched(finish, result)
    return result


def _before(place: Place, reader: Reader, function: Function, args: Any, kwargs: Any) -> Any:
    if place.watch.skips(place, reader.op):
        return lambda result: None
    if _is_captured():
        return place.watch.step_aside(place.name, CAPTURED)
    return _unwatched(place.watch.before, place, reader, function, args, kwargs)


def _unwatched(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    was_busy, _THREAD.is_busy = _THREAD.is_busy, True
    try:
        return function(*args, **kwargs)
    finally:
        _THREAD.is_busy = was_busy


def _is_captured() -> bool:
    try:
        return bool(torch.jit.is_tracing() or torch.cuda.is_current_stream_capturing())
    except RuntimeError:
        # There is no GPU.
        return False


_LIBRARIES = {TRANSFORMERS, *FUNCTIONS, *PLANS}
_ON_IMPORT = OnImport(_LIBRARIES, _wrap_library)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ACTIVE.clear)
