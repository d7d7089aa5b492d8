"""Tells whether every parameter of a PyTorch model really trains.

    with gradzoo.watch() as run:
        train()
    run.assert_passed()

`python -m gradzoo watch -- python train.py` does the same for a script, with no edit.
"""

from ._native import Error
from ._watch import Finding, Watch, watch

__all__ = ["Error", "Finding", "Watch", "watch"]
