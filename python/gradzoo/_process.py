"""The watcher inside one of the processes that `python -m gradzoo watch` has started."""

import atexit
import json
import multiprocessing.util
import os
import sys
import uuid
from pathlib import Path

from . import _native
from ._hooks import Hooks
from ._job import STOP, Job, Outcome
from ._replicas import write_atomically
from ._run import Run

UNFINISHED = "the process ended before its run was judged"


class Process:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._label = Path(sys.argv[0]).name or "python"
        self._begin()
        os.register_at_fork(after_in_child=self._begin_anew)
        atexit.register(self._finish)

    def _begin(self) -> None:
        self._run = Run(self._job.options(), Path(self._job.folder))
        self._hooks = Hooks(self._run, self._on_progress)
        self._path = Path(self._job.folder) / f"{uuid.uuid4()}.cell"
        self._cell = _native.Cell.inconclusive(self._label, UNFINISHED)
        self._told: set[tuple[str, str]] = set()
        self._has_begun = self._has_ended = False

    def _begin_anew(self) -> None:
        """A forked process has trained nothing yet."""
        ties = self._run.ties
        self._hooks.remove()
        self._begin()
        vars(self._run.ties).update(vars(ties))

    def _on_progress(self) -> None:
        with self._hooks.guard():
            if not self._has_begun:
                self._has_begun = True
                # The children of `multiprocessing` skip `atexit`.
                multiprocessing.util.Finalize(None, self._finish, exitpriority=0)
                self._save(UNFINISHED)
            if self._run.has_news:
                self._tell()
        has_failed = self._job.stop and self._told
        if has_failed or (self._job.steps and self._run.steps >= self._job.steps):
            self._finish()
            (Path(self._job.folder) / STOP).touch()
            raise SystemExit(0)

    def _tell(self) -> None:
        self._run.has_news = False
        cell = self._run.cell(self._label)
        found = {(kind, name) for kind, names in cell.findings() for name in names or [""]}
        if found <= self._told:
            return
        self._cell, self._told = cell, self._told | found
        self._save(UNFINISHED)
        if not self._run.surveys.rank:
            findings = _native.Report([cell]).text(False).split("\n\n")[0]
            print(f"gradzoo, after step {self._run.steps}:\n{findings}", file=sys.stderr, flush=True)

    def _finish(self) -> None:
        if self._has_ended or not (self._has_begun or self._hooks.error):
            return
        self._has_ended = True
        self._hooks.remove()
        if not self._hooks.error:
            with self._hooks.guard():
                self._cell = self._run.finish(self._label)
        self._save(self._hooks.error and f"the watcher failed: {self._hooks.error}")

    def _save(self, doubt: str | None) -> None:
        outcome = Outcome(self._label, self._run.surveys.rank, doubt, self._cell.to_json())
        write_atomically(self._path, json.dumps(vars(outcome)))
