import gpu
import ml_dtypes
import numpy as np
import pytest
from blockwise import blockwise
from float_sweeps import BINARY, UNARY, arguments, faults, pairs

import corelane as cl
from corelane.codegen.host.cpu import find_cpu
from corelane.dataflow.ir.dtypes import DTYPES

SPECIAL = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, 2, -2, 3, -3, np.inf, -np.inf, np.nan, 1e-40, 88.5, -100, 1e30, -3e38]
TARGETS = ["host", "interpreter", *["cuda"] * gpu.PRESENT]
NARROW = [np.dtype(getattr(ml_dtypes, name, name)) for name, dtype in DTYPES.items() if dtype.is_narrow]


def samples(dtype):
    rng = np.random.default_rng(0)
    wide = rng.choice([-1, 1], 700) * 10 ** rng.uniform(-12, 12, 700)
    return np.concatenate([SPECIAL, wide, rng.uniform(-1, 1, 600), rng.uniform(-12, 12, 600)]).astype(dtype)


def stacked(functions, *inputs, **settings):
    """Every function in one kernel, which saves compiles."""

    def rows(*blocks):
        result = cl.empty((len(functions), inputs[0].size), inputs[0].dtype)
        for row, function in enumerate(functions):
            result[row] = function(*blocks)
        return result

    return blockwise(rows, *inputs, shape=(len(functions), inputs[0].size), **settings)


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


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("cpu", ["native", "sse2"])
def test_narrow_floats_convert_exactly(name, cpu):
    if cpu == "sse2" and "x86" not in find_cpu().triple:
        pytest.skip("not an x86 processor")
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    every = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        np.testing.assert_array_equal(blockwise(lambda x: x, every, dtype=np.float32, cpu=cpu), wide)
        ties = wide / 2 + np.roll(wide, 1) / 2
        near = np.concatenate([ties, np.nextafter(ties, np.float32(0)), ties * np.float32(1.1), samples(np.float32)])
        got = blockwise(lambda x: x, near, dtype=dtype, cpu=cpu)
        want = near.clip(-448, 448) if name == "float8_e4m3fn" else near
        np.testing.assert_array_equal(got.astype(np.float32), want.astype(dtype).astype(np.float32))


def test_float_to_integer_saturates(target):
    x = np.array([1.9, -1.9, 300, -300, np.nan, np.inf, -np.inf], np.float32)
    assert blockwise(lambda x: x, x, dtype=np.int8, target=target).tolist() == [1, -1, 127, -128, 0, 127, -128]
    assert blockwise(lambda x: x, x, dtype=np.uint8, target=target).tolist() == [1, 0, 255, 0, 0, 255, 0]


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint64])
def test_integer_division_and_shifts_never_trap(dtype, target):
    limits = np.iinfo(dtype)
    values = np.array([v for v in (limits.min, -7, -1, 0, 1, 3, 7, 70, limits.max) if v >= limits.min], dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(values, values))
    functions = [lambda a, b: a // b, lambda a, b: a % b, lambda a, b: a << b, lambda a, b: a >> b]
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(stacked(functions, x, y, target=target), [f(x, y) for f in functions])
