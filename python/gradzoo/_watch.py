"""The watcher as a context manager."""

import difflib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from . import _native

if TYPE_CHECKING:
    from ._hooks import Hooks
    from ._run import Run

Patterns = str | Iterable[str]
LABEL = "watch"


@dataclass(frozen=True)
class Finding:
    """One kind of failure, such as `no-gradient`, with the names of all tensors that have it."""

    kind: str
    params: list[str]


def watch(expect: Patterns = (), exempt: Mapping[str, Patterns] | None = None, patience: int | None = None) -> "Watch":
    """Watches all training inside a `with` block.

    If `expect` has patterns, exactly those tensors must train. `exempt` has patterns for each kind of exemption, as in
    `{"masked": "qkv.weight"}`.
    """
    pairs = [(kind, pattern) for kind, patterns in (exempt or {}).items() for pattern in _listed(patterns)]
    return Watch(_native.Options(_listed(expect), pairs, patience))


class Watch:
    """A run that is or was watched. Asking for any result ends the watching. `str` gives the report's text."""

    def __init__(self, options: _native.Options) -> None:
        self._options = options
        self._watching: tuple[Run, Hooks] | None = None
        self._cell = _native.Cell.inconclusive(LABEL, "it has not been entered with `with`")

    def __enter__(self) -> "Watch":
        # Only now, so that the package and its pytest plugin load without PyTorch.
        from ._hooks import Hooks
        from ._run import Run

        run = Run(self._options)
        self._watching = run, Hooks(run, lambda: None)
        return self

    def __exit__(self, *_: object) -> None:
        self._report()

    def __str__(self) -> str:
        return self._report().text(False)

    @property
    def passed(self) -> bool:
        """Whether something was shown to train, and nothing failed."""
        return self._report().passed()

    @property
    def findings(self) -> list[Finding]:
        self._report()
        return [Finding(kind, params) for kind, params in self._cell.findings()]

    def assert_passed(self) -> None:
        """Raises an `AssertionError` with the report's text, unless it has passed."""
        __tracebackhide__ = True
        if not self.passed:
            raise AssertionError(f"\n{self}")

    def coverage(self) -> str:
        """Every tensor with its verdict, and no measured number, so that it suits a snapshot."""
        return self._report().coverage()

    def assert_coverage(self, path: str | os.PathLike[str]) -> None:
        """Asserts that it has passed, and that the file has its coverage. `GRADZOO_UPDATE=1` writes the file."""
        __tracebackhide__ = True
        self.assert_passed()
        path, found = Path(path), self.coverage()
        if os.environ.get("GRADZOO_UPDATE") == "1":
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(found, encoding="utf-8")
        stored = path.read_text(encoding="utf-8-sig") if path.exists() else ""
        if lines := list(
            difflib.unified_diff(stored.splitlines(), found.splitlines(), str(path), "this run", lineterm="")
        ):
            raise AssertionError("\n".join(["the coverage differs; GRADZOO_UPDATE=1 accepts it", *lines]))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as JSON."""
        self._report().save_json(path)

    def save_junit(self, path: str | os.PathLike[str]) -> None:
        self._report().save_junit(path)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        self._report().save_html(path)

    def _report(self) -> _native.Report:
        if self._watching:
            (run, hooks), self._watching = self._watching, None
            hooks.remove()
            if not hooks.error:
                with hooks.guard():
                    self._cell = run.finish(LABEL)
            if hooks.error:
                self._cell = _native.Cell.inconclusive(LABEL, f"the watcher failed: {hooks.error}")
        return _native.Report([self._cell])


def _listed(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)
