"""Adapters that run programs written for other packages."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import ClassVar

from corelane.compat.devices import redirect_cuda
from corelane.dataflow.errors import ArgumentError

__all__ = ["install"]

_ADAPTED = ("sunsim", "tilelang", "tilelens", "torch_sunmmio", "ttl", "ttlang", "ttnn")
"""Each of these packages, submodules included, is replaced by our subpackage of the same name."""


def _no_module(name: str, parent: ModuleType) -> ModuleNotFoundError:
    from corelane.compat import gaps

    owner, _, last = name.rpartition(".")
    modules = {each: member for each, member in vars(parent).items() if isinstance(member, ModuleType)}
    siblings = [each for each, member in modules.items() if "__getattr__" in vars(member)]  # the rest are internal
    message = f"Corelane's adapter for {name.partition('.')[0]} has no module {name}"
    return ModuleNotFoundError(gaps.at_callers_line(message, gaps.nearest(last, siblings, owner)), name=name)


def _means_ttlangs_simulator() -> bool:
    """`sim` is a common name, so a script's own module keeps it."""
    spec = PathFinder.find_spec("sim")
    return spec is None or any(Path(folder, "ttnnsim.py").exists() for folder in spec.submodule_search_locations or ())


def _scripts_own(name: str) -> importlib.machinery.ModuleSpec | None:
    """Projects keep their kernels in a folder named `ttlang`, too."""
    folder = PathFinder.find_spec("ttlang") if name.rpartition(".")[0] == "ttlang" else None
    return PathFinder.find_spec(name, list(folder.submodule_search_locations or ())) if folder else None


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    real: ClassVar[set[str]] = set()  # the packages that are left as they are

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        package = name.partition(".")[0]
        # TileLang brings its own TVM, which stands in unless one is installed.
        is_bundled = package == "tvm" and "tilelang" in sys.modules and not PathFinder.find_spec("tvm")
        is_simulator = package == "sim" and not self.real and _means_ttlangs_simulator()
        if package in self.real or not (package in _ADAPTED or is_bundled or is_simulator):
            return None
        if name.count(".") > 1 and not sys.modules[name.rpartition(".")[0]].__name__.startswith(__name__):
            return None  # it is in a package of the script's own
        ours = f"{__name__}.{'tilelang.' * is_bundled}{name}"
        try:
            importlib.import_module(ours)
        except ModuleNotFoundError as error:
            if error.name != ours:
                raise
            if own := _scripts_own(name):
                return own
            raise _no_module(name, sys.modules[ours.rpartition(".")[0]]) from None
        vars(sys.modules[ours]).setdefault("__path__", [])  # so that a missing submodule is asked for here
        return importlib.machinery.ModuleSpec(name, self, loader_state=ours)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = sys.modules[module.__spec__.loader_state]


def install(*, real_ttnn: bool = False) -> None:
    """Make the packages that Corelane stands in for import as its adapters, for the rest of this process.

    If there is no GPU, torch then also takes `device="cuda"` to mean the CPU. With `real_ttnn`, TT-Lang programs get
    Tenstorrent's own ttnn, and run on its device.
    """
    if real_ttnn:
        _Aliases.real.add("ttnn")
        if importlib.util.find_spec("ttnn") is None:
            raise ArgumentError("the real ttnn is not installed", hint='In a clone: pip install ".[ttnn]"')
    if not any(isinstance(finder, _Aliases) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Aliases())
    redirect_cuda()
