"""The compute program, against the interpreter."""

import float_sweeps
import numpy as np
import pytest
from blockwise import blockwise
from random_kernels import random_case
from wormhole_harness import (
    BF16,
    HAS_LIBTTSIM,
    TARGET,
    error,
    large,
    needs_libttsim,
    normal,
    on_both,
    quiet,
)

import corelane as cl

pytestmark = quiet
SPECIAL = np.float32([0, 1, -1, 0.5, -0.5, 1.5, 2.5, 2, -3, np.inf, -np.inf, np.nan, -np.nan, 88.5, -100, 1e30])
COMMON = ("exp", "log", "reciprocal", "sqrt", "rsqrt", "tanh", "sigmoid", "gelu", "relu", "sin")
COUNT = 1000 if HAS_LIBTTSIM else 32


@pytest.mark.parametrize("name", [name if name in COMMON else large(name) for name in float_sweeps.UNARY])
def test_function_over_the_whole_range(name):
    x = float_sweeps.arguments(np.float32, COUNT)
    assert float_sweeps.faults([name], x if HAS_LIBTTSIM else np.append(x[:7], x[7::3]), target=TARGET) == {}


@needs_libttsim
@pytest.mark.parametrize("dtype", [BF16, np.float16])
@pytest.mark.parametrize("names", [COMMON[:5], COMMON[5:]])
def test_functions_of_every_narrow_float(names, dtype):
    assert float_sweeps.faults(names, float_sweeps.arguments(dtype), target=TARGET) == {}


@pytest.mark.parametrize("name", [name if name == "mod" else large(name) for name in float_sweeps.BINARY])
def test_function_of_two_operands_over_the_whole_range(name):
    x, y = (each[:: 1 if HAS_LIBTTSIM else 7] for each in float_sweeps.pairs(np.float32, COUNT))
    if name in ("mod", "floordiv"):
        y[abs(y) < 2.0**-103] = 0  # or the remainder may be subnormal
    assert float_sweeps.faults([name], x, y, target=TARGET) == {}


BINARY = {
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "eq": lambda a, b: a == b,
    "ne": lambda a, b: a != b,
    "constants": lambda a, b: (a >= 1) ^ (b == -np.inf) ^ (a <= np.inf) ^ (b != 0),
    "max": cl.maximum,
    "min": cl.minimum,
    "fmax": cl.math.fmax,
    "div": lambda a, b: a / b,
    "where": lambda a, b: cl.where(a > b, a - b, -b),
}


@pytest.mark.parametrize("name", BINARY)
def test_pairs_of_special_values(name):
    x, y = (grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL))
    np.testing.assert_allclose(*on_both(BINARY[name], x, y), rtol=2e-7, atol=1e-37)


@needs_libttsim
def test_powers_and_remainders():
    x, y = normal(2, 500) * 3
    np.testing.assert_allclose(
        *on_both(lambda a, b: abs(a) ** b + (-2.0) ** cl.math.round(b), x, y), rtol=2e-5, atol=1e-4
    )
    np.testing.assert_allclose(*on_both(lambda a, b: a % b + a // b, x, y), atol=1e-5)


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_narrow_floats_round_to_even(dtype):
    x, y = normal(2, 5, 40, dtype=dtype)
    x[0, :4], y[0, :4] = (65504, 6e-8, np.inf, 256), (32, 6e-8, 1, 1)
    np.testing.assert_array_equal(*on_both(lambda a, b: (a + b).astype(dtype) * 3, x, y))


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, *map(large, (np.uint32, np.int16, np.int64))])
def test_integers(dtype):
    limits = np.iinfo(dtype)
    x, y = np.random.default_rng(0).integers(limits.min, limits.max, (2, 20), dtype, endpoint=True)
    x[:2] = limits.min, limits.max

    def mixed(a, b):
        return cl.where(a < b, a * 5 - (b >> 3), ~a ^ b // 4) + cl.maximum(a, b) % 8 + a * b + a // b

    np.testing.assert_array_equal(*on_both(mixed, x, y))
    np.testing.assert_array_equal(*on_both(lambda a: a, x, dtype=np.float32))


def test_masks_from_indices_and_a_run_time_size():
    def masked(x, n):
        rows, columns = cl.iota(x.shape, 0), cl.iota(x.shape, 1)
        return cl.where((columns < n) & (columns <= 3 * rows + 1), x, rows - columns)

    for n in (35, 1 << 40):
        np.testing.assert_array_equal(*on_both(masked, normal(6, 40), n=n))


@pytest.mark.parametrize("shape", [(7, 33), large((64, 96)), large((40, 33)), large((3, 2100))])
def test_broadcasts_keep_every_bit(shape):
    x, column, row = normal(*shape), normal(shape[0], 1), normal(shape[1])
    np.testing.assert_array_equal(*on_both(lambda x, c, r: (x + c) - r + x[1, 2], x, column, row))


@pytest.mark.parametrize(("shape", "dtype"), [((33, 20), BF16), ((6, 9), np.float32), large((64, 70), np.float32)])
def test_transpose(shape, dtype):
    np.testing.assert_array_equal(*on_both(lambda x: x.T, normal(*shape, dtype=dtype), shape=shape[::-1]))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        *(((5, 37), 1), ((35, 6), 0), ((70,), 0)),
        *(large(shape, axis) for shape in ((70, 200), (200, 40), (3, 40, 33), (2, 5000)) for axis in range(len(shape))),
    ],
)
def test_reductions_ignore_the_padding(shape, axis):
    x, rest = -abs(normal(*shape)) - 1, (*shape[:axis], 1, *shape[axis + 1 :])
    np.testing.assert_array_equal(*on_both(lambda x: x.max(axis, keepdims=True), x, shape=rest))
    np.testing.assert_allclose(*on_both(lambda x: x.sum(axis, keepdims=True), x, shape=rest), rtol=2e-6)


@needs_libttsim
def test_other_reductions_and_scans():
    def several(x):
        truths = (x > 2).any(axis=1, keepdims=True) | (x > -1.9).all(axis=0)
        return x.cumsum(1) + x.min() + (x / 9 + 1).prod(axis=0) + truths + (x > 0).sum(axis=1, keepdims=True)

    np.testing.assert_allclose(*on_both(several, normal(37, 45)), atol=2e-5)


def test_scalars_from_blocks_steer_the_program():
    def halve(x):
        y = x * 1
        while y[0] > 1:
            y *= 0.5
        y[3] = y[1] / 3
        return y

    np.testing.assert_array_equal(*on_both(halve, np.float32([7, 2, 3, 4, 5])))


def test_more_values_than_registers():
    def crowded(x):
        powers = [x]
        for n in cl.unroll(range(9)):
            powers.append(powers[-1] * x + n)
        total = x
        for power in powers[::-1]:
            total = total * 0.5 + power
        return total

    np.testing.assert_allclose(*on_both(crowded, normal(64)), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("fidelity", "low", "high"), [(3, 0, 1e-3), large(4, 0, 1e-3), (2, 1e-3, 1e-2), (1, 1e-2, 5e-2)]
)
def test_bfloat16_matmul_at_each_fidelity(fidelity, low, high):
    a, b = normal(2, 32, 32, dtype=BF16)
    assert low < error(*on_both(lambda a, b: a @ b, a, b, dtype=np.float32, fidelity=fidelity)) < high


@pytest.mark.parametrize(
    ("m", "k", "n"), [(9, 7, 33), large(1, 40, 50), large(50, 64, 1), large(96, 100, 160), large(160, 64, 224)]
)
@pytest.mark.parametrize("dtype", [BF16, large(np.float16), large(np.float32)])
def test_matmuls_of_any_size_either_way_round(m, k, n, dtype):
    a, b, c = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype), normal(m, n)
    assert error(*on_both(lambda a, b, c: c + a @ b.T, a, b.T.copy(), c, shape=(m, n), dtype=np.float32)) < 2e-3
    if HAS_LIBTTSIM:
        assert error(*on_both(lambda a, b: a.T @ b, a.T.copy(), b, shape=(m, n))) < 4e-3


@pytest.mark.parametrize("dtype", [np.float32, large(np.int32)])
def test_a_matmul_off_the_matrix_unit_is_exact(dtype):
    a, b = (normal(4, 3) * 50).astype(dtype), (normal(3, 5) * 50).astype(dtype)
    assert error(*on_both(lambda a, b: a @ b, a, b, shape=(4, 5), fidelity="float32")) < 2e-7


def test_rounding_float32_operands_is_announced_once(monkeypatch, recwarn):
    monkeypatch.setattr("corelane.runtime.targets.tensix.launcher._warned", False)
    for _ in range(2):
        blockwise(lambda a: a @ a, normal(32, 32), target=TARGET, fidelity=1)
    (warning,) = (w for w in recwarn if w.category is cl.KernelWarning)
    assert warning.filename == __file__ and "TF32" in str(warning.message)


@needs_libttsim
@pytest.mark.parametrize("seed", [seed for seed in range(12) if random_case(seed).dtype != "float64"])
def test_random_kernels(seed):
    random_case(seed).check(target=TARGET, fidelity="float32")


@needs_libttsim
def test_the_matrix_units_erratum_is_as_documented():
    def accumulate(old, ones, n):
        total = old + 0
        for _ in range(n):  # which keeps the sum in Dst
            total += ones @ ones
        return total

    inputs = np.full((32, 32), -(1 + 2**-23), np.float32), np.eye(32, dtype=np.float32)
    assert on_both(accumulate, *inputs, n=1)[0][0, 0] == (-16 if TARGET == "wormhole" else -(2**-23))
    assert on_both(accumulate, *inputs, n=1, fidelity="float32")[0][0, 0] == -(2**-23)


@pytest.mark.parametrize("n", [-(2**63), 2**32, *map(large, (-1, 5, 2**63 - 1))])
def test_blocks_against_a_wider_scalar(n):
    def masks(x, n):
        held = cl.minimum(x, n) if is_above else cl.maximum(x, n)
        tests = x < n, x.astype(cl.uint32) >= n, cl.iota((4,), dtype=cl.int64) - 5 < n, held == x
        return sum(test.astype(cl.int32) << bit for bit, test in enumerate(tests))

    x, is_above = [-(2**31), 0, 7, 2**31 - 1], n >= -(2**31)
    kept = [(min if is_above else max)(a, n) == a for a in x]
    want = [(a < n) + 2 * (a % 2**32 >= n) + 4 * (i - 5 < n) + 8 * kept[i] for i, a in enumerate(x)]
    assert blockwise(masks, np.int32(x), n=n, target=TARGET).tolist() == want


def test_a_result_that_the_block_s_type_cannot_hold_is_refused():
    with pytest.raises(cl.DeviceError, match="int32, cannot hold this int64"):
        blockwise(lambda x, n: cl.minimum(x, n), np.int32([0, 7]), n=-(2**63), target=TARGET)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, c, n: cl.math.sin(a) * cl.math.cos(b) + cl.math.cos(a) * cl.math.sin(b) * c,
        lambda a, b, c, n: a % b + a // b + c,
        lambda a, b, c, n: cl.maximum(cl.iota((8,)) * 3, n) * b + (cl.minimum(cl.iota((8,)), n) + 1).astype(cl.int32),
        lambda a, b, c, n: cl.where((cl.iota((8,)) < n) & (cl.iota((8,)) * 2 >= n - 3), a, b),
    ],
)
@needs_libttsim
def test_long_formulas_and_wider_scalars_stay_on_the_vector_unit(function, monkeypatch):
    monkeypatch.setattr("corelane.codegen.tensix.vectors.VectorStep._gather", None)
    monkeypatch.setattr("corelane.codegen.tensix.planning.StepPlanner.note", None)
    np.testing.assert_allclose(*on_both(function, *normal(3, 8) * 100, n=5), rtol=1e-6, atol=1e-4)
