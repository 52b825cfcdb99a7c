"""`tilelang.testing`. A portable kernel runs on any device, so what a test requires of the GPU is always met."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from corelane.compat import gaps
from corelane.tile.testing import set_random_seed, torch_assert_close

__all__ = ["main", "set_random_seed", "torch_assert_close"]


def _unchanged(test: Any) -> Any:
    return test


def requires_package(*names: str) -> Callable[[Any], Any]:
    """A test that needs a package which is missing says so when it imports that."""
    return _unchanged


def __getattr__(name: str) -> Callable[..., Any]:
    if not name.startswith("requires_"):
        gaps.absent(__name__)(name)
    return (lambda *version, **mode: _unchanged) if "_version" in name else _unchanged


def main() -> None:
    """Run the calling file's tests, with pytest if it is installed, and exit."""
    script = sys._getframe(1).f_globals
    try:
        import pytest
    except ImportError:
        for name, test in list(script.items()):
            if name.startswith("test") and callable(test):
                test()
                print(f"{name} passed")
        sys.exit(0)
    sys.exit(int(pytest.main([script["__file__"], "-p", "no:cacheprovider", *sys.argv[1:]])))
