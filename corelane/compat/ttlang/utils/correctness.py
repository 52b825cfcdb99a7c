"""The assertions with which TT-Lang programs compare their results."""

from __future__ import annotations

from typing import Any

import numpy as np

from corelane.compat import gaps
from corelane.runtime.memory.tensors import as_array

__all__ = ["assert_allclose", "assert_pcc", "assert_with_ulp"]
__getattr__ = gaps.absent(__name__)


def _pair(first: Any, second: Any) -> tuple[Any, Any]:
    a, b = (as_array(tensor).astype(np.float64) for tensor in (first, second))
    if a.shape != b.shape:
        raise AssertionError(f"the shapes differ: {a.shape} and {b.shape}")
    return a, b


def assert_allclose(actual: Any, expected: Any, rtol: float = 1e-5, atol: float = 1e-8, verbose: bool = True) -> None:
    np.testing.assert_allclose(*_pair(actual, expected), rtol=rtol, atol=atol, equal_nan=False, verbose=verbose)


def assert_pcc(golden: Any, actual: Any, threshold: float = 0.9999) -> float:
    """Check Pearson's correlation coefficient, and give it."""
    a, b = _pair(golden, actual)
    with np.errstate(all="ignore"):  # constant tensors have no coefficient, and pass only if equal
        pcc = 1.0 if np.array_equal(a, b) else float(np.corrcoef(a.ravel(), b.ravel())[0, 1])
    if not pcc >= threshold:
        raise AssertionError(f"the correlation is {pcc:.6f}, below {threshold}")
    return pcc


def assert_with_ulp(
    expected_result: Any, actual_result: Any, ulp_threshold: float = 10, allow_nonfinite: bool = False
) -> None:
    """Check the error in units of the last place of the actual result's type."""
    expected, actual = _pair(expected_result, actual_result)
    finite = np.isfinite(expected)
    if not (allow_nonfinite or finite.all()) or not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        raise AssertionError("the tensors hold infinities or NaNs that are not allowed, or that differ")
    units = np.spacing(np.abs(expected[finite]).astype(as_array(actual_result).dtype)).astype(np.float64)
    worst = np.max(np.abs(actual[finite] - expected[finite]) / units, initial=0)
    if not worst <= ulp_threshold:
        raise AssertionError(f"the error reaches {worst:.1f} units in the last place, above {ulp_threshold}")
