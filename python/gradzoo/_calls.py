"""How the layers that get no gradient are called, which tells why they get none."""

import weakref

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.weak import WeakIdKeyDictionary

from ._inventory import frames

# The later a word is in this list, the more it says.
CALLS = ["never called", "no_grad", "called", "cut checkpoint"]


class Calls:
    """It follows the forward passes of one step for each tensor, and otherwise costs nothing."""

    def __init__(self) -> None:
        self.found: dict[str, str] = {}
        self._names: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._handle: torch.utils.hooks.RemovableHandle | None = None

    def follow(self, layers: dict[str, weakref.ref[nn.Module] | None]) -> None:
        for name, reference in layers.items():
            layer = reference and reference()
            if layer is not None and name not in self.found:
                self._names.setdefault(layer, []).append(name)
        if self._names and self._handle is None:
            self._handle = nn.modules.module.register_module_forward_pre_hook(self._on_call)

    def end_step(self) -> None:
        for names in self._names.values():
            for name in names:
                self.found.setdefault(name, CALLS[0])
        self.stop()

    def stop(self) -> None:
        if self._handle:
            self._handle.remove()
        self._names, self._handle = WeakIdKeyDictionary(), None

    def _on_call(self, layer: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling():
            return
        for name in self._names.get(layer, []):
            self.found[name] = max(self.found.get(name, CALLS[0]), _kind_of_call(), key=CALLS.index)


def _kind_of_call() -> str:
    if torch.is_grad_enabled():
        return "called"
    for frame in frames():
        if frame.f_code is CheckpointFunction.forward.__code__:
            inputs = [own for own in frame.f_locals["args"] if isinstance(own, torch.Tensor)]
            # A sound checkpoint calls it again in the backward pass, with gradients on.
            return "no_grad" if any(own.requires_grad for own in inputs) else "cut checkpoint"
    return "no_grad"
