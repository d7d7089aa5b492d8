"""What `python -m gradzoo watch` and the processes that it starts tell each other."""

from dataclasses import dataclass

from . import _native

# The environment variable that has the job, as JSON.
VARIABLE = "GRADZOO_WATCH"
# The file by which a process says that the watcher has ended it.
STOP = "stop"


@dataclass
class Job:
    # Where the processes leave their files.
    folder: str
    expect: list[str]
    exempt: list[tuple[str, str]]
    patience: int | None
    stop: bool
    steps: int | None

    def options(self) -> _native.Options:
        return _native.Options(self.expect, [(kind, pattern) for kind, pattern in self.exempt], self.patience)


@dataclass
class Outcome:
    """What one process has found."""

    label: str
    # None if it is alone.
    rank: int | None
    # Why the cell is not the whole verdict, if it is not.
    doubt: str | None
    # As JSON.
    cell: str
