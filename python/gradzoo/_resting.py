"""Whether what is frozen stays as it is. Each tensor has a hash, and no copy."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from . import _measure, _native
from ._inventory import Entry


@dataclass
class Rest:
    dtype: torch.dtype
    fingerprint: int
    # For a running statistic: the hashes of some weights beside it.
    beside: list[int] | None
    has_changed: bool = False
    is_compared: bool = False


class Resting:
    def __init__(self, options: _native.Options) -> None:
        self._options = options
        self._entries: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._rests: dict[str, Rest] = {}
        self._averages: set[str] = set()

    def offer(self, tensor: torch.Tensor, entry: Entry) -> None:
        """Takes the tensor if it should not change."""
        if tensor in self._entries or entry.name in self._averages or not self._should_rest(tensor, entry):
            return
        self._entries[tensor] = entry
        if not (entry.name in self._rests and self._rests[entry.name].has_changed):
            beside = _beside(entry) if entry.is_statistic else None
            self._rests[entry.name] = Rest(tensor.dtype, _measure.fingerprint(tensor), beside)

    def remove(self, tensor: torch.Tensor) -> None:
        if entry := self._entries.pop(tensor, None):
            del self._rests[entry.name]

    def compare(self, with_weights: bool) -> None:
        self.excuse_averages()
        for tensor, entry in list(self._entries.items()):
            rest = self._rests[entry.name]
            # It may have been unfrozen or cast since.
            if not (self._should_rest(tensor, entry) and tensor.dtype == rest.dtype and _measure.is_whole(tensor)):
                del self._entries[tensor]
            elif (with_weights or entry.is_statistic) and not rest.has_changed:
                rest.has_changed, rest.is_compared = _measure.fingerprint(tensor) != rest.fingerprint, True

    def excuse_averages(self) -> None:
        """A statistic may change if the frozen weights beside it do, as an EMA teacher's."""
        for tensor, entry in list(self._entries.items()):
            rest = self._rests[entry.name]
            if entry.is_statistic and self._should_rest(tensor, entry) and _beside(entry) != rest.beside:
                self.remove(tensor)
                self._averages.add(entry.name)

    def names(self) -> list[str]:
        return [name for name, rest in self._rests.items() if rest.is_compared]

    def cell(self) -> _native.Cell:
        rests = [
            (name, own.beside is not None, own.has_changed) for name, own in self._rests.items() if own.is_compared
        ]
        return _native.resting(self._options, rests)

    def _should_rest(self, tensor: torch.Tensor, entry: Entry) -> bool:
        if entry.is_statistic:
            weights = _nearest_parameters(entry)
            return bool(weights) and not any(own.requires_grad for own in weights)
        return not tensor.requires_grad or self._options.expects(entry.name) is False


def _beside(entry: Entry) -> list[int]:
    return [_measure.fingerprint(own) for own in _nearest_parameters(entry)[:2] if _measure.is_whole(own)]


def _nearest_parameters(entry: Entry) -> list[nn.Parameter]:
    """Those of the layer, or if it has none those of the smallest module around it that has some."""
    layer, root = (None if own is None else own() for own in [entry.layer, entry.root])
    if layer is None or root is None:
        return []
    if own := list(layer.parameters()):
        return own
    around = (module for module in root.modules() if any(inner is layer for inner in module.modules()))
    return min(filter(None, (list(module.parameters()) for module in around)), key=len, default=[])
