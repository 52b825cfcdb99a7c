"""Adapters that run programs written for other packages."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType

from corelane.compat.devices import redirect_cuda

__all__ = ["install"]

_ALIASES: dict[str, str] = {
    "tilelang": "corelane.compat.tilelang",
    "tilelens": "corelane.compat.tilelens",
    "ttl": "corelane.compat.ttl",
    "ttlang": "corelane.compat.ttlang",
    "ttnn": "corelane.compat.ttnn",
}
"""Each foreign package, and ours that stands in for it, submodules included."""


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        package, dot, rest = name.partition(".")
        if package not in _ALIASES:
            return None
        ours = _ALIASES[package] + dot + rest
        try:
            importlib.import_module(ours)
        except ModuleNotFoundError as error:
            if error.name != ours:
                raise
            raise ModuleNotFoundError(f"Corelane's adapter for {package} has no module {name}", name=name) from None
        return importlib.machinery.ModuleSpec(name, self, loader_state=ours)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = sys.modules[module.__spec__.loader_state]


def install() -> None:
    """Make the packages that Corelane stands in for import as its adapters, for the rest of this process."""
    if not any(isinstance(finder, _Aliases) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Aliases())
    redirect_cuda()
