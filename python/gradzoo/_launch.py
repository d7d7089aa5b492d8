"""Runs a command with the watcher in each of its Python processes, and collects what they find."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

from . import _native
from ._job import STOP, VARIABLE, Job, Outcome

# The seconds that the other processes get to end by themselves, once the watcher has ended one.
GRACE = 20


def run(command: list[str], job: Job) -> int:
    """Returns the command's status as a shell has it, or 0 if the watcher has ended it."""
    paths = [str(Path(__file__).parent / "_boot"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {VARIABLE: json.dumps(vars(job)), "PYTHONPATH": os.pathsep.join(paths)}
    try:
        process = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise _native.Error(f"`{command[0]}`: expected a program, found: {error.strerror}") from error
    # A terminal sends Ctrl-C to the command too.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    stop = Path(job.folder) / STOP
    while process.poll() is None:
        if stop.exists() and time.time() > stop.stat().st_mtime + GRACE:
            process.terminate()
        time.sleep(0.05)
    if stop.exists():
        return 0
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def collect(job: Job) -> _native.Report:
    """The ranks of a job make one cell, and any other process that has trained makes its own."""
    files = sorted(Path(job.folder).glob("*.cell"), key=os.path.getmtime)
    outcomes = [Outcome(**json.loads(path.read_text())) for path in files]
    ranks = sorted((own for own in outcomes if own.rank is not None), key=lambda own: own.rank or 0)
    groups = [[own] for own in outcomes if own.rank is None] + ([ranks] if ranks else [])
    cells = []
    for number, group in enumerate(groups, 1):
        label = group[0].label if len(groups) == 1 else f"{group[0].label}/{number}"
        cell = _native.Cell.of_ranks(label, [_native.Cell.from_json(own.cell) for own in group])
        doubts = [own.doubt for own in group if own.doubt]
        cells.append(_native.Cell.inconclusive(label, doubts[0]) if doubts and not cell.findings() else cell)
    reason = "no backward pass and no step was seen; the watcher cannot reach `python -I`, `-E` or `-S`"
    return _native.Report(cells or [_native.Cell.inconclusive("watch", reason)])
