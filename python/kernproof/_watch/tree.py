"""The names of a model's modules, and the count of its forward passes."""

import weakref

import torch

from . import hooks


class Tree:
    def __init__(self, root: torch.nn.Module) -> None:
        self._root = weakref.ref(root)
        self._names: weakref.WeakKeyDictionary[torch.nn.Module, str | None]
        self._names = weakref.WeakKeyDictionary()
        self._entered: set[int] = set()
        self.step = 0

    def name(self, module: torch.nn.Module) -> str | None:
        """None if the module is no part of the model."""
        if module not in self._names and (root := self._root()) is not None:
            # The model may have gained a module since it was last walked.
            self._names[module] = None
            walked = {own: name or type(own).__name__ for name, own in root.named_modules()}
            self._names.update(walked)
            for own in {type(own): own for own in walked}.values():
                hooks.wrap_modelling_code(own)
        return self._names.get(module)

    def enter(self, module: torch.nn.Module) -> bool:
        """Notes a call from outside the model, and says whether a step begins with it.

        `model.forward(...)` is not seen itself, but calls several children. They make one step.
        """
        is_first, is_again = not self._entered, id(module) in self._entered
        if is_again:
            self.step += 1
            self._entered.clear()
        self._entered.add(id(module))
        return is_first or is_again
