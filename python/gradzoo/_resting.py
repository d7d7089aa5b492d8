"""Whether what is frozen stays as it is. Each tensor has a hash, and no copy."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from . import _measure, _native
from ._inventory import Entry


@dataclass
class Rest:
    is_statistic: bool
    dtype: torch.dtype
    fingerprint: int
    has_changed: bool = False
    is_compared: bool = False


class Resting:
    def __init__(self, options: _native.Options) -> None:
        self._options = options
        self._names: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._rests: dict[str, Rest] = {}

    def offer(self, tensor: torch.Tensor, entry: Entry) -> None:
        """Takes the tensor if it should not change."""
        if tensor not in self._names and self._should_rest(tensor, entry):
            self._names[tensor] = entry.name
            self._rests[entry.name] = Rest(entry.is_statistic, tensor.dtype, _measure.fingerprint(tensor))

    def remove(self, tensor: torch.Tensor) -> None:
        self._rests.pop(self._names.pop(tensor, None), None)

    def compare(self, entries: WeakIdKeyDictionary) -> None:
        for tensor, name in list(self._names.items()):
            rest = self._rests[name]
            # It may have been unfrozen or cast since.
            if not self._should_rest(tensor, entries[tensor]) or tensor.dtype != rest.dtype or tensor.is_meta:
                del self._names[tensor]
            elif not rest.has_changed:
                rest.has_changed, rest.is_compared = _measure.fingerprint(tensor) != rest.fingerprint, True

    def names(self) -> list[str]:
        return [name for name, rest in self._rests.items() if rest.is_compared]

    def cell(self) -> _native.Cell:
        rests = [(name, own.is_statistic, own.has_changed) for name, own in self._rests.items() if own.is_compared]
        return _native.resting(self._options, rests)

    def _should_rest(self, tensor: torch.Tensor, entry: Entry) -> bool:
        if not entry.is_statistic:
            return not tensor.requires_grad or self._options.expects(entry.name) is False
        layer, root = entry.layer and entry.layer(), entry.root and entry.root()
        if layer is None or root is None:
            return False
        return not any(own.requires_grad for own in _nearest_parameters(layer, root))


def _nearest_parameters(layer: nn.Module, root: nn.Module) -> list[nn.Parameter]:
    """Those of the layer, or if it has none those of the smallest module around it that has some."""
    if own := list(layer.parameters()):
        return own
    around = (module for module in root.modules() if any(inner is layer for inner in module.modules()))
    return min(filter(None, (list(module.parameters()) for module in around)), key=len, default=[])
