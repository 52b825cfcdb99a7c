"""Many boxes at once, in NumPy: which elements they share, and which they leave out."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from corelane.dataflow.checker.budget import Budget
from corelane.dataflow.checker.findings import Inconclusive
from corelane.dataflow.checker.unrolling import Array, spread
from corelane.dataflow.stepping.events import Point

MODES = "read", "write", "atomic"


def _distinct(numbers: Array) -> Array:
    """`np.unique`, whose first call spends a tenth of a default check on importing `numpy.ma`."""
    ordered = np.sort(numbers, axis=None)
    return ordered[_opens_run(ordered)]


def _opens_run(ordered: Array) -> Array:
    return np.diff(ordered, prepend=ordered[:1] - 1) != 0


def cut(corners: Array, shape: Point, budget: Budget) -> tuple[list[Array], Array, Array]:
    """Cut a shape along every face of some boxes: the cuts on each axis, and the (box, piece) pairs that overlap.

    `corners[n]` has box n's first index and the one past its last. Pieces are numbered in row-major order.
    """
    cuts = [_distinct(np.append(corners[:, :, axis], (0, size))) for axis, size in enumerate(shape)]
    if math.prod(map(len, cuts)) >> 62:
        raise Inconclusive("the boxes are too many")
    box, piece = np.arange(len(corners)), np.zeros(len(corners), np.int64)
    for axis, at in enumerate(cuts):
        first, last = np.searchsorted(at, corners[:, :, axis].T)
        piece = piece * (len(at) - 1) + first[box]
        if (last - first > 1).any():
            source, offset = spread((last - first)[box], budget)
            box, piece = box[source], piece[source] + offset
    return cuts, box, piece


def first_gap(corners: Array, shape: Point) -> tuple[Point, int] | None:
    """The first element that no box covers, and how many there are. None if there is none, or too many boxes."""
    try:
        cuts, _, pieces = cut(corners, shape, Budget(100_000))
    except Inconclusive:
        return None
    covered, counts = _distinct(pieces), [len(at) - 1 for at in cuts]
    if len(covered) == math.prod(counts):
        return None
    missing = np.searchsorted(covered - np.arange(len(covered)), 1)
    sizes: Any = math.prod(np.diff(at)[n] for at, n in zip(cuts, np.unravel_index(covered, counts), strict=True))
    element = tuple(int(at[n]) for at, n in zip(cuts, np.unravel_index(missing, counts), strict=True))
    return element, math.prod(shape) - int(sizes.sum())


def collide(corners: Array, shape: Point, owners: Array, modes: Array, budget: Budget) -> bool:
    """Whether boxes of different owners share an element in conflicting modes."""
    _, box, pieces = cut(corners, shape, budget)
    return bool(contested(pieces, owners[box], modes[box]).any())


def contested(elements: Array, owners: Array, modes: Array) -> Array:
    """Which accesses are to an element that different owners touch in conflicting modes (indices of MODES)."""
    order = np.argsort(elements, kind="stable")
    is_first = _opens_run(elements[order])
    starts, owners = np.flatnonzero(is_first), owners[order]
    kinds = np.bitwise_or.reduceat(1 << modes[order], starts)
    harmless = (kinds == 1 << MODES.index("read")) | (kinds == 1 << MODES.index("atomic"))
    shared = np.minimum.reduceat(owners, starts) != np.maximum.reduceat(owners, starts)
    result = np.empty(len(elements), bool)
    result[order] = (shared & ~harmless)[np.cumsum(is_first) - 1]
    return result
