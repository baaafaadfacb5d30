"""Making `import pytorch_lightning` give `lightning.pytorch`, in a worker.

The two packages are copies of one source, but neither's Trainer takes the other's modules and callbacks.
"""

import sys
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_NEW_NAMES = {"pytorch_lightning": "lightning.pytorch", "lightning_fabric": "lightning.fabric"}


def _renamed(name: str) -> str:
    top, dot, rest = name.partition(".")
    return _NEW_NAMES[top] + dot + rest


class _Redirect(Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.partition(".")[0] in _NEW_NAMES and find_spec(_renamed(name)) else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_renamed(module.__name__))


_REDIRECT = _Redirect()


def redirect() -> None:
    """Call this before any of the user's code is imported."""
    if _REDIRECT not in sys.meta_path:
        sys.meta_path.insert(0, _REDIRECT)
