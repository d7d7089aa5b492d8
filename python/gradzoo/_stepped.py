"""The parameters that steps move, in parts that each have a judge."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from . import _measure, _native
from ._inventory import Inventory

# What stands in for the learning rate of a loop that has none to read.
UNKNOWN_RATE = 1.0
# In such a loop, the smallest few of the weights that change show when it has taken a step.
WITNESSES = 8
# If they do not, so many backward passes count as one.
MOST_PASSES = 64


@dataclass
class Verdict:
    """What was found between two backward passes."""

    cell: _native.Cell
    first: int
    last: int


def in_turn(verdicts: list[Verdict]) -> list[_native.Cell]:
    """Their cells. That a tensor trained in one does not lift its failure in another that began after that."""
    failed, cells = [verdict for verdict in verdicts if verdict.cell.findings()], []
    for verdict in verdicts:
        cells.append(verdict.cell)
        for later in failed:
            if later.first > verdict.last:
                cells[-1] = cells[-1].yielding_to(later.cell)
    return cells


class Part:
    """Some parameters that step together."""

    def __init__(
        self, options: _native.Options, inventory: Inventory, tensors: list[torch.Tensor], passes: int
    ) -> None:
        entries = [inventory.entries[tensor] for tensor in tensors]
        self.tensors = {entry.name: tensor for entry, tensor in zip(entries, tensors, strict=True)}
        described = [
            (entry.name, list(tensor.shape), entry.kind_of_layer(), tensor)
            for entry, tensor in zip(entries, tensors, strict=True)
        ]
        self.native = _native.Part(options, described)
        self._shapes = [tensor.shape for tensor in tensors]
        # The numbers of the backward passes before its first step and its last.
        self.first = self.last = passes

    def is_reshaped(self) -> bool:
        """Whether the script has put values of another shape into one of the tensors."""
        return self._shapes != [tensor.shape for tensor in self.tensors.values()]

    def verdict(self, cell: _native.Cell) -> Verdict:
        return Verdict(cell, self.first, self.last)

    def before_step(self, groups: dict[int, dict]) -> None:
        """`groups` has each tensor's group of an optimizer, by the tensor's id."""
        own = [groups.get(id(tensor), {}) for tensor in self.tensors.values()]
        rates = [UNKNOWN_RATE if group.get("lr") is None else float(group["lr"]) for group in own]
        self.native.before_step(rates, [bool(group.get("maximize")) for group in own])

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        if not self.native.is_looking():
            yield
            return
        unhooked: dict[str, torch.Tensor] = {}
        self.native.before_backward()
        with contextlib.ExitStack() as hooks:
            for name, tensor in self.tensors.items():
                if tensor._backward_hooks and tensor.requires_grad:
                    hooks.enter_context(_first_hook(tensor, _keeping(unhooked, name)))
            yield
        self.native.after_backward(unhooked)


class ByWeights:
    """A part that no optimizer steps. A step has been taken if its weights have changed since a backward pass."""

    def __init__(self, part: Part, changed: list[torch.Tensor], roots: list[weakref.ref]) -> None:
        """The loop has been seen to change the tensors that are `changed`, of the models `roots`."""
        self.part, self._roots = part, roots
        self._witnesses = sorted(changed, key=torch.numel)[:WITNESSES]
        self._fingerprints: list[int] = []
        self._passes = 0

    def after_backward(self) -> None:
        self.part.before_step({})
        self._fingerprints = list(map(_measure.fingerprint, self._witnesses))
        self._passes += 1

    def is_gone(self) -> bool:
        return bool(self._roots) and all(root() is None for root in self._roots)

    def has_stepped(self) -> bool:
        if not self._passes:
            return False
        return self._passes >= MOST_PASSES or self._fingerprints != list(map(_measure.fingerprint, self._witnesses))

    def end_step(self) -> bool:
        """Says whether something new has failed."""
        self._passes = 0
        return self.part.native.after_step(False)


def groups_of(optimizer: torch.optim.Optimizer) -> dict[int, dict]:
    return {id(tensor): group for group in optimizer.param_groups for tensor in group["params"]}


def members_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return list({id(tensor): tensor for group in optimizer.param_groups for tensor in group["params"]}.values())


def _keeping(gradients: dict[str, torch.Tensor], name: str) -> Callable[[torch.Tensor], None]:
    def keep(gradient: torch.Tensor) -> None:
        # The script's hooks may change it in place.
        if gradient is not None:
            gradients[name] = gradient.detach().clone()

    return keep


@contextlib.contextmanager
def _first_hook(tensor: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> Iterator[None]:
    others = list(tensor._backward_hooks)
    with tensor.register_hook(hook):
        # Autograd goes by the order of insertion, which `move_to_end` does not change.
        for key in others:
            tensor._backward_hooks[key] = tensor._backward_hooks.pop(key)
        yield
