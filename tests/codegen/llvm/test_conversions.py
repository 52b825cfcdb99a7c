"""Conversions and integer arithmetic, whose references need only NumPy."""

import ml_dtypes
import numpy as np
import pytest
from blockwise import blockwise, stacked

from corelane.codegen.host.cpu import find_cpu

SPECIAL = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, 2, -2, 3, -3, np.inf, -np.inf, np.nan, 1e-40, 88.5, -100, 1e30, -3e38]


def samples(dtype):
    rng = np.random.default_rng(0)
    wide = rng.choice([-1, 1], 700) * 10 ** rng.uniform(-12, 12, 700)
    return np.concatenate([SPECIAL, wide, rng.uniform(-1, 1, 600), rng.uniform(-12, 12, 600)]).astype(dtype)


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
