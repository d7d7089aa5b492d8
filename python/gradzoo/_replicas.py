"""Whether the ranks keep the same weights. They compare hashes through files, so no rank ever waits for another."""

import json
from pathlib import Path

import torch

from . import _measure


class Replicas:
    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        # For each step, and each name: the hash, and whether DDP has the tensor.
        self._own: dict[int, dict[str, tuple[int, bool]]] = {}
        self._compared: set[Path] = set()
        self._began_alike: dict[int, bool] = {}
        self.has_compared = False
        # Each name with a rank other than 0 on which it differs.
        self.drifted: dict[str, int] = {}

    def publish(self, step: int, tensors: list[tuple[str, torch.Tensor, bool]]) -> None:
        """Takes the names and the weights before this step, each with whether DDP has it."""
        self._own[step] = {name: (_measure.fingerprint(tensor), is_wrapped) for name, tensor, is_wrapped in tensors}
        write_atomically(self._folder / f"{self._rank}-{step}.hashes", json.dumps(self._own[step]))
        self.compare()

    def compare(self) -> None:
        """With all that the other ranks have published so far. The last rank to end has seen everything."""
        files = {(*map(int, path.stem.split("-")),): path for path in self._folder.glob("*.hashes")}
        for (rank, step), path in sorted(files.items()):
            if rank == self._rank or step not in self._own or path in self._compared:
                continue
            self._compared.add(path)
            own, theirs = self._own[step], json.loads(path.read_text())
            differing = [name for name in own if name in theirs and own[name][0] != theirs[name][0]]
            # Ranks that share no DDP, and begin with other weights, may each have a part of one model.
            began_alike = self._began_alike.setdefault(rank, not differing and own.keys() == theirs.keys())
            if began_alike or any(is_wrapped for _, is_wrapped in own.values()):
                self.has_compared |= step > min(self._own)
                self.drifted |= dict.fromkeys(differing, max(rank, self._rank))


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(text)
    partial.replace(path)
