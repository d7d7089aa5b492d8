"""Parameters that two layers shared when they were built."""

import weakref
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from . import _measure
from ._inventory import Inventory


@dataclass
class Place:
    layer: weakref.ref[nn.Module]
    field: str
    # Whether the script has put something else there since, which may be meant to untie it.
    is_reassigned: bool = False

    def tensor(self) -> torch.Tensor | None:
        layer = self.layer()
        return None if layer is None else layer._parameters.get(self.field)


class Ties:
    def __init__(self) -> None:
        # Where each parameter was first put.
        self._first: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._pairs: list[tuple[Place, Place]] = []
        # For each layer, its places in those pairs.
        self._places: WeakIdKeyDictionary = WeakIdKeyDictionary()
        # Whether one has been put into a module since this was last cleared.
        self.has_new_parameters = False
        # Each name with the one that it has lost.
        self.broken: dict[str, str] = {}

    def on_parameter(self, layer: nn.Module, field: str, tensor: nn.Parameter | None) -> None:
        for place in self._places.get(layer, []):
            place.is_reassigned |= place.field == field and place.tensor() is not tensor
        if tensor is None:
            return
        self.has_new_parameters = True
        place, first = Place(weakref.ref(layer), field), self._first.get(tensor)
        if first is None or first.tensor() is not tensor:
            self._first[tensor] = place
        elif (first.layer(), first.field) != (layer, field):
            pair = (Place(first.layer, first.field), place)
            self._pairs.append(pair)
            for own in pair:
                self._places.setdefault(own.layer(), []).append(own)

    def on_layer(self, parent: nn.Module, field: str, layer: nn.Module | None) -> None:
        """A new layer takes over the ties of the one that it replaces."""
        old = parent._modules.get(field)
        if old is None or layer is None or old is layer:
            return
        for place in self._places.get(old, []):
            if place.field in layer._parameters:
                place.layer, place.is_reassigned = weakref.ref(layer), True
                self._places.setdefault(layer, []).append(place)

    def compare(self, inventory: Inventory) -> None:
        """Looks at the pairs whose tensors have names. One that has come apart is looked at once."""
        waiting = []
        for pair in self._pairs:
            first, second = (place.tensor() for place in pair)
            if first is None or second is None:
                continue
            if first is second or first not in inventory.entries or second not in inventory.entries:
                waiting.append(pair)
                continue
            one, other = inventory.entries[first], inventory.entries[second]
            is_apart = one.root == other.root and (first.requires_grad or second.requires_grad)
            if not (is_apart and _measure.is_whole(first) and _measure.is_whole(second)):
                continue
            if _begin_alike(first, second) or not any(place.is_reassigned for place in pair):
                self.broken |= {one.name: other.name, other.name: one.name}
        self._pairs = waiting


def _begin_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether they are equal, but for rows that one has gained as a vocabulary does."""
    first, second = torch.atleast_1d(first.detach(), second.detach())
    rows = min(len(first), len(second))
    return _measure.fingerprint(first[:rows]) == _measure.fingerprint(second[:rows])
