"""Which of a launch's tensors share bytes, for making copies of them that overlap as they do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from corelane.runtime.memory.tensors import TensorLayout


class Stretch(NamedTuple):
    """A range of addresses, and the tensors that lie in it."""

    start: int
    end: int
    tensors: tuple[int, ...]


def stretches(addresses: Sequence[int], layouts: Sequence[TensorLayout]) -> list[Stretch]:
    """No two of them overlap. An empty tensor is in none."""
    spans = [(at + layout.reach[0], at + layout.reach[1]) for at, layout in zip(addresses, layouts, strict=True)]
    found: list[Stretch] = []
    for (start, end), n in sorted((span, n) for n, span in enumerate(spans) if span[0] < span[1]):
        if found and start < found[-1].end:
            found[-1] = Stretch(found[-1].start, max(end, found[-1].end), (*found[-1].tensors, n))
        else:
            found.append(Stretch(start, end, (n,)))
    return found
