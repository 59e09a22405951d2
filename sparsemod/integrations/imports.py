"""Integrations with parts of PyTorch that take seconds to import wait until somebody else does."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Follower:
    """An import finder that finds nothing new, but imports one module right after another."""

    def __init__(self, leader: str, follower: str) -> None:
        self.leader, self.follower = leader, follower

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.leader:
            return None
        later: list[Any] = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # An archive has one loader for all its modules.
                    importlib.import_module(self.follower)

            spec.loader.exec_module = exec_module
        return spec


def import_after(leader: str, follower: str) -> None:
    """Import the module `follower` as soon as `leader` has been imported."""
    if leader in sys.modules:
        importlib.import_module(follower)
    else:
        sys.meta_path.insert(0, _Follower(leader, follower))
