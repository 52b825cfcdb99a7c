import ml_dtypes
import numpy as np
import pytest
import torch
from blockwise import blockwise

import corelane as cl
from corelane.codegen.host.cpu import find_cpu
from corelane.dataflow.ir.operations import FUNCTIONS, ROUNDINGS

SPECIAL = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, 2, -2, 3, -3, np.inf, -np.inf, np.nan, 1e-40, 88.5, -100, 1e30, -3e38]
ACTIVATIONS = ("relu", "leaky_relu", "elu", "celu", "selu", "silu", "hardsigmoid", "softplus", "softsign")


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


def reference(name, *inputs):
    function = getattr(torch, name, None) or getattr(torch.nn.functional, name)
    with np.errstate(over="ignore"):
        return function(*(torch.from_numpy(x).double() for x in inputs)).numpy().astype(inputs[0].dtype)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-6), (np.float64, 5e-14)])
def test_functions_match_torch_in_double(dtype, rtol, target):
    names = (
        *FUNCTIONS,
        *ROUNDINGS,
        *ACTIVATIONS,
        "frac",
        "reciprocal",
        "square",
        "abs",
        "sign",
        "signbit",
        "isnan",
        "isinf",
    )
    x = samples(dtype)
    for name, got in zip(names, stacked([getattr(cl.math, name) for name in names], x, target=target), strict=True):
        # These subtract nearly equal numbers, so their error is relative to their input.
        atol = rtol if name in ("gelu", "hardsigmoid") else 1e-37
        keep = np.isfinite(x) if name == "gelu" else np.s_[:]
        np.testing.assert_allclose(got[keep], reference(name, x)[keep], rtol=rtol, atol=atol, err_msg=name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_of_two_operands(dtype, target):
    values = np.concatenate([SPECIAL[:15], np.random.default_rng(1).uniform(-9, 9, 17)]).astype(dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(values, values))
    pairs = [
        *((getattr(cl.math, name), getattr(np, name)) for name in ("pow", "atan2", "copysign", "fmin", "fmax")),
        (cl.maximum, np.maximum),
        (cl.minimum, np.minimum),
        (lambda a, b: a // b, np.floor_divide),
        (lambda a, b: a % b, np.mod),
    ]
    results = stacked([ours for ours, _ in pairs], x, y, target=target)
    for got, (_, theirs) in zip(results, pairs, strict=True):
        with np.errstate(all="ignore"):
            # A GPU has no C library, and our float64 formulas for these two are good to 1e-14.
            ulps = 45 if (target, dtype) == ("cuda", np.float64) and theirs in (np.power, np.arctan2) else 5
            np.testing.assert_allclose(got, theirs(x, y), rtol=ulps * np.finfo(dtype).eps, err_msg=theirs.__name__)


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
        np.testing.assert_array_equal(got.astype(np.float32), near.astype(dtype).astype(np.float32))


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
