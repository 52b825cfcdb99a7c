"""`tilelang.language`."""

from typing import Any

from corelane.tile import language as _ours
from corelane.tile.language import *  # noqa: F403

__all__ = _ours.__all__


def __getattr__(name: str) -> Any:
    return getattr(_ours, name)
