"""The parameters that get gradients, and that no step has taken up."""

from dataclasses import dataclass

import torch
from torch.utils.weak import WeakIdKeyDictionary

from . import _measure, _native
from ._stepped import Verdict


@dataclass
class Wait:
    name: str
    fingerprint: int
    # How many backward passes and steps the run had taken at its first gradient.
    first_pass: int
    first_step: int
    passes: int = 1
    is_overdue: bool = False


class Loose:
    def __init__(self, options: _native.Options) -> None:
        self._options = options
        self._tensors: WeakIdKeyDictionary = WeakIdKeyDictionary()
        # By name, and also of the tensors that are gone.
        self._waits: dict[str, Wait] = {}
        self._held: set[str] = set()

    def see(self, tensor: torch.Tensor, name: str, passes: int, steps: int) -> None:
        """Takes one that has a gradient after a backward pass."""
        if tensor in self._tensors:
            self._tensors[tensor].passes += 1
        else:
            self._tensors[tensor] = self._waits[name] = Wait(name, _measure.fingerprint(tensor), passes, steps)

    def remove(self, tensor: torch.Tensor) -> None:
        if wait := self._tensors.pop(tensor, None):
            del self._waits[wait.name]
            self._held.discard(wait.name)

    def take_changed(self, is_over: bool) -> list[torch.Tensor]:
        """Those that the script has changed. Each is looked at whenever its number of passes has doubled."""
        due = [(tensor, wait) for tensor, wait in self._tensors.items() if is_over or wait.passes.bit_count() == 1]
        changed = [tensor for tensor, wait in due if _measure.fingerprint(tensor) != wait.fingerprint]
        for tensor in changed:
            self.remove(tensor)
        return changed

    def are_due(self, steps: int) -> bool:
        """Whether `judge` might find something new."""
        waits = (wait for wait in self._waits.values() if not wait.is_overdue)
        return any(self._is_overdue(wait, steps, False) for wait in waits)

    def judge(self, held: list[torch.Tensor], steps: int, is_over: bool) -> None:
        """`held` are the tensors that optimizers have."""
        self.note_held(held)
        for wait in self._waits.values():
            wait.is_overdue |= self._is_overdue(wait, steps, is_over)

    def note_held(self, held: list[torch.Tensor]) -> None:
        self._held.update(self._tensors[tensor].name for tensor in held if tensor in self._tensors)

    def names(self) -> list[str]:
        return list(self._waits)

    def unjudged(self) -> list[str]:
        return [name for name, wait in self._waits.items() if not wait.is_overdue]

    def verdict(self) -> Verdict:
        overdue = [wait for wait in self._waits.values() if wait.is_overdue]
        first = max((wait.first_pass for wait in overdue), default=0)
        return Verdict(
            _native.unmoved(self._options, {own.name: own.name in self._held for own in overdue}), first, first
        )

    def _is_overdue(self, wait: Wait, steps: int, is_over: bool) -> bool:
        if wait.name in self._held:
            return _native.is_overdue(self._options, wait.passes, 0, is_over)
        # Passes that begin after the last step are no training.
        others = steps - wait.first_step
        return (others > 0 or not steps) and _native.is_overdue(self._options, wait.passes, others, is_over)
