"""Python runs this at its start, since `watch` has put this folder on `PYTHONPATH`.

Launchers and helpers run it too, so it only arranges for the watcher to start once the process imports PyTorch.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
import types

FOLDER = os.path.dirname(os.path.abspath(__file__))


class AfterTorch:
    """A finder that leaves the finding to the others."""

    is_asking = False

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name != "torch" or self.is_asking:
            return None
        self.is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_asking = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_watch(module: types.ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                watch()

            spec.loader.exec_module = execute_and_watch  # type: ignore[method-assign]
        return spec


def load(name: str, paths: list[str]) -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, paths)
    if spec and spec.loader:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def watch() -> None:
    try:
        # The script's environment need not have the package.
        if "gradzoo" not in sys.modules:
            load("gradzoo", [os.path.dirname(os.path.dirname(FOLDER))])
        from gradzoo._job import VARIABLE, Job
        from gradzoo._process import Process

        Process(Job(**json.loads(os.environ[VARIABLE])))
    except Exception as error:
        print(f"gradzoo: the watcher could not start, and the script goes on: {error!r}", file=sys.stderr)


if "GRADZOO_WATCH" in os.environ:
    sys.meta_path.insert(0, AfterTorch())
# This file hides any other of its name.
sys.path[:] = [path for path in sys.path if os.path.abspath(path) != FOLDER]
load("sitecustomize", sys.path)
