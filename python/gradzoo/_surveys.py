"""Now and then, a comparison of what should be as it was, or as it is on the other ranks."""

from pathlib import Path

import torch

from . import _native
from ._inventory import Inventory
from ._replicas import Replicas
from ._resting import Resting

# A survey is due each time the run has grown by a quarter, within these pauses.
SHORTEST_PAUSE, LONGEST_PAUSE = 2, 256
# The frozen weights may be many, and a change in them does not go away. They are compared in one survey of so many.
WEIGHTS_EVERY = 8


class Surveys:
    def __init__(self, options: _native.Options, inventory: Inventory, folder: Path | None) -> None:
        """The ranks of one job share a `folder`."""
        self.resting = Resting(options)
        # The rank of this process, if it is one of several.
        self.rank: int | None = None
        self._inventory, self._folder = inventory, folder
        self._replicas: Replicas | None = None
        self._count = self._next_step = 0

    def is_due(self, step: int) -> bool:
        return step >= self._next_step

    def take(self, step: int, trained: dict[str, torch.Tensor], statistics: list[torch.Tensor]) -> None:
        """Any of the running `statistics` may have been frozen since the last one."""
        self._next_step = step + min(max(step // 4, SHORTEST_PAUSE), LONGEST_PAUSE)
        self.resting.compare(with_weights=self._count % WEIGHTS_EVERY == 1)
        self._count += 1
        for tensor in statistics:
            self.resting.offer(tensor, self._inventory.entries[tensor])
        if self._replicas:
            is_wrapped = self._inventory.replicated
            shared = [(name, own, own in is_wrapped) for name, own in trained.items() if is_wrapped.get(own, True)]
            self._replicas.publish(step, shared)

    def find_rank(self) -> None:
        distributed = torch.distributed
        if self.rank is None and distributed.is_available() and distributed.is_initialized():
            if distributed.get_world_size() > 1:
                self.rank = distributed.get_rank()
                self._replicas = Replicas(self._folder, self.rank) if self._folder else None

    def drifted(self) -> dict[str, int]:
        return self._replicas.drifted if self._replicas else {}

    def finish(self) -> list[str]:
        """Returns what it has not checked."""
        self.resting.excuse_averages()
        if self._replicas:
            self._replicas.compare()
        has_compared = self.rank is None or (self._replicas and self._replicas.has_compared)
        return [] if has_compared else ["whether the ranks keep the same weights"]
