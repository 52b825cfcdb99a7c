import gpu
import ml_dtypes
import numpy as np
import pytest
from blockwise import stacked
from float_sweeps import BINARY, UNARY, arguments, faults, pairs

import corelane as cl
from corelane.dataflow.ir.dtypes import DTYPES

TARGETS = ["host", "interpreter", *["cuda"] * gpu.PRESENT]
NARROW = [np.dtype(getattr(ml_dtypes, name, name)) for name, dtype in DTYPES.items() if dtype.is_narrow]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_over_the_whole_range(dtype, target):
    assert faults(UNARY, arguments(dtype, 1500), target=target) == {}
    assert faults(BINARY, *pairs(dtype, 1500), target=target) == {}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_formulas_that_the_others_are_made_of(dtype, target):
    """Without a GPU, these are the ones that are also assembled for one."""
    assert faults(("expm1", "log1p", "rsqrt", "cos", "asin", "erf"), arguments(dtype, 100), target=target) == {}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_functions_of_narrow_floats(dtype, target):
    """A GPU takes quick quotients in a launch of narrow floats, unless it also rounds to whole numbers."""
    x = arguments(dtype)[:: 1 if target == "cuda" or dtype.itemsize == 1 else 7]
    quick = ("exp", "exp2", "sigmoid", "erf", "rsqrt", "tanh", "gelu", "gelu_tanh", "silu", "softplus", "softsign")
    # The host runs the float32 code between two casts, so there the types share out the functions.
    share = slice(NARROW.index(dtype), None, len(NARROW)) if target == "host" else slice(None)
    assert faults(UNARY[share], x, target=target) == {}
    assert target != "cuda" or faults(quick, x, target=target) == {}
    assert faults(BINARY[share], *pairs(dtype, 500), target=target) == {}


def test_the_float64_formulas_that_the_host_leaves_to_its_c_library(monkeypatch, tmp_path):
    """A GPU has no such library, and runs them."""
    monkeypatch.setattr("corelane.codegen.host.core._LIBM", ())
    monkeypatch.setenv("CORELANE_CACHE_DIR", str(tmp_path))
    assert faults(("sin", "cos", "tan", "erf"), arguments(np.float64, 4000), target="host", library=False) == {}
    assert faults(("pow", "atan2"), *pairs(np.float64), target="host") == {}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_and_extremes_are_exact(dtype, target):
    x, y = pairs(dtype, 500)
    with np.errstate(all="ignore"):
        want = [np.mod(x, y), np.fmax(x, y), np.minimum(x, y), np.copysign(x, y)]
    got = stacked([lambda a, b: a % b, cl.math.fmax, cl.minimum, cl.math.copysign], x, y, target=target)
    np.testing.assert_array_equal(got, want)
