"""Finding a quasi-affine formula that gives every value of a table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.ir import affine
from corelane.dataflow.ir import expressions as ex


def fit(variables: Sequence[ir.Expr], points: Any, values: Any) -> ir.Expr | None:
    """A sum of the variables, perhaps modulo a constant, and perhaps with one variable split into two digits.

    `points` has a row for each of `values`, and a column for each variable. The formula is tested on all of them.
    """
    low, unit = int(values.min()), int(np.gcd.reduce(values - values.min())) or 1
    values = (values - low) // unit
    for terms, table in _bases(list(variables), points):
        slopes = np.array([_slope(table, values, n) for n in range(len(terms))], np.int64)
        gaps, period = values - table @ slopes, int(values.max()) + 1
        if (gaps == gaps[0]).all():
            weights = {term: unit * int(slope) for term, slope in zip(terms, slopes, strict=True) if slope}
            return affine.Linear(weights, low + unit * int(gaps[0])).expression()
        if not ((gaps - gaps[0]) % period).any():
            weights = {term: int(slope) for term, slope in zip(terms, slopes % period, strict=True) if slope}
            turning = ex.mod(affine.Linear(weights, int(gaps[0]) % period).expression(), period)
            return ex.add(ex.mul(turning, unit), low)
    return None


def _bases(variables: list[ir.Expr], points: Any) -> Iterator[tuple[list[ir.Expr], Any]]:
    yield variables, points
    for n, variable in enumerate(variables):
        size = int(points[:, n].max()) + 1
        for radix in (radix for radix in range(2, size) if size % radix == 0):
            terms = [*variables[:n], ex.floordiv(variable, radix), ex.mod(variable, radix), *variables[n + 1 :]]
            yield terms, np.column_stack([points[:, :n], *np.divmod(points[:, n], radix), points[:, n + 1 :]])


def _slope(points: Any, values: Any, column: int) -> int:
    """The difference between two neighbours along one column, or 0 if there are none."""
    order = np.lexsort([points[:, column], *np.delete(points, column, axis=1).T])
    steps = np.diff(points[order], axis=0)
    neighbours = np.flatnonzero((steps == np.eye(points.shape[1], dtype=np.int64)[column]).all(axis=1))
    return int(np.diff(values[order])[neighbours[0]]) if len(neighbours) else 0
