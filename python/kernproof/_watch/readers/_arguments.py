"""The arguments of a library's function by name, whichever release of it is installed."""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

import torch

from ..reading import Tensors, need, plain

_signature = functools.cache(inspect.signature)


class Arguments:
    def __init__(self, function: Any, args: Any, kwargs: Any) -> None:
        self._function = function
        self._parameters = _signature(function).parameters
        self.given = dict(_signature(function).bind(*args, **kwargs).arguments)
        for name, parameter in self._parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                self.given |= self.given.pop(name, {})
        self._read: set[str] = set()

    def name(self, *names: str) -> str | None:
        """The first of these names that the function has."""
        return next((x for x in names if x in self.given or x in self._parameters), None)

    def get(self, *names: str, default: Any = None) -> Any:
        """The value of the first of these that is not None."""
        self._read.update(names)
        values = (self.given.get(name, self._default(name)) for name in names)
        return next((value for value in values if value is not None), default)

    def refuse_others(self, harmless: Iterable[str]) -> None:
        """An argument that was not read may change the result, unless it has its default."""
        for name in self.given.keys() - self._read - set(harmless):
            value, default = self.given[name], self._default(name)
            is_default = value is default or (not torch.is_tensor(value) and value == default)
            need(is_default or value is None, f"it takes `{name}`, which watch does not know")

    def call(self, **changed: Any) -> Any:
        return self._function(**self.given | changed)

    def _default(self, name: str) -> Any:
        parameter = self._parameters.get(name)
        return None if not parameter or parameter.default is parameter.empty else parameter.default


def used_pages(k: Any, v: Any, table: torch.Tensor, lengths: torch.Tensor, size: int) -> Tensors:
    """The paged form of `attention`, with a copy of only the pages that hold keys."""
    table, lengths = plain(table).long(), plain(lengths).to(table.device, copy=True)
    is_used = torch.arange(table.shape[1], device=table.device) * size < lengths[:, None]
    pages, numbers = torch.where(is_used, table, 0).clamp(min=0).unique(return_inverse=True)
    caches = {"k_cache": plain(k)[pages.to(k.device)], "v_cache": plain(v)[pages.to(v.device)]}
    return caches | {"block_table": numbers, "seq_lens_k": lengths}
