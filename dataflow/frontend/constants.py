"""The constants of a call, by which reports tell kernels of one name apart."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from corelane.dataflow.ir.dtypes import DType

Constants: TypeAlias = tuple[tuple[str, object], ...]


def plain_constants(arguments: Mapping[str, object]) -> Constants:
    """Only numbers, strings and types are kept, so that no object outlives its call for this."""
    return tuple(item for item in arguments.items() if isinstance(item[1], int | float | str | DType | None))
