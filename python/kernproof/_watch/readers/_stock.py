"""Tells a library's own code from a user's, and calls a module without touching it."""

import copy
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch


def library_class(kind: type) -> type:
    """The class whose meaning a module is held to. A user's subclass has that of its base."""
    return next(base for base in kind.__mro__ if "forward" in vars(base) and _is_installed(base))


def _is_installed(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_known = kind.__module__.startswith(("torch.", "transformers", "vllm."))
    return is_known or "site-packages" in file or "dist-packages" in file


def stock(function: Callable[..., Any], owner: type = object) -> Callable[..., Any] | None:
    """The function without its wrappers, if transformers has written it and the helpers that it
    names. Those are in its module, or are methods of `owner`."""
    inner = inspect.unwrap(function)
    if not inspect.isfunction(inner):
        return None
    names = inner.__code__.co_names
    helpers = (getattr(owner, name, inner.__globals__.get(name)) for name in names)
    homes = {one.__globals__["__name__"] for one in (inner, *filter(inspect.isfunction, helpers))}
    return inner if all(home.startswith(("transformers.", "torch.")) for home in homes) else None


def on_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, torch.Tensor) else value


def twin(module: Any, move: Callable[[Any], Any] = lambda x: x, **replaced: Any) -> Any:
    """A copy without hooks or replaced methods. It shares the weights, but for `replaced`."""
    other = copy.copy(module)
    own = vars(other)
    for name, value in list(own.items()):
        if isinstance(value, OrderedDict) and "hook" in name:
            own[name] = OrderedDict()
        elif callable(value) and callable(getattr(type(module), name, None)):
            del own[name]
    for kind in "_parameters", "_buffers":
        own[kind] = {name: move(x) for name, x in own[kind].items() if name not in replaced}
    own["_modules"] = {name: x and twin(x, move) for name, x in own["_modules"].items()}
    own.update(replaced)
    return other
