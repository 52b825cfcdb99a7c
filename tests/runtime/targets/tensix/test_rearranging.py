"""Reshapes, shuffles and integer unpacking: right against NumPy, and not done element by element."""

import numpy as np
import pytest
from routed_kernels import numbers
from wormhole_harness import BF16, HAS_LIBTTSIM, TARGET, large

import corelane as cl
from corelane.runtime.driver.session import session

pytestmark = pytest.mark.slow


def in_blocks(fill, shape, dtype, *inputs):
    """The block that `fill(out, *blocks)` writes, and the lines of the build report about a processor's slow work."""

    @cl.kernel(grid=(1, 1), target=TARGET)
    def one_block(out, x, y=None):
        tensors = [tensor for tensor in (x, y) if tensor is not None]
        rings = [cl.CircularBuffer(tensor.shape, tensor.dtype, depth=1) for tensor in tensors]
        results = cl.CircularBuffer(out.shape, out.dtype, depth=1)

        @cl.datamovement
        def move():
            for tensor, ring in zip(tensors, rings, strict=True):
                with ring.reserve() as slot:
                    cl.copy(tensor, slot).wait()
            with results.wait() as result:
                cl.copy(result, out).wait()

        @cl.compute
        def compute():
            with results.reserve() as result:
                fill(result, *[ring.wait() for ring in rings])
            for ring in rings:
                ring.pop()

    out, launches = np.full(shape, 111, dtype), []
    with session(observers=[launches.append]):
        one_block(out, *inputs)
    notes = launches[0].compiled.artifact(launches[0].compiled.job()).notes
    return out, [note for note in notes if "element by element" in note]


def elementwise(formula, shape, dtype, *inputs):
    """`formula(i, j, *blocks)` for each element, which reads the same on NumPy's arrays."""

    def fill(out, *blocks):
        for i, j in cl.parallel(*shape):
            out[i, j] = formula(i, j, *blocks)

    got, slow = in_blocks(fill, shape, dtype, *inputs)
    np.testing.assert_array_equal(got, np.asarray(formula(*np.indices(shape), *inputs)).astype(dtype))
    assert slow == []


READS = {
    "halves": (lambda i, j, x: x[i, j // 2], 64),
    "quarters": (lambda i, j, x: x[i, j >> 2], 96),
    "eighths": (lambda i, j, x: x[i, j // 8], 64),
    "scales of 16": (lambda i, j, x: x[i, j // 16], 96),
    "scales of 32": (lambda i, j, x: x[i, j // 32], 64),
    "scales of 64": (lambda i, j, x: x[i // 16, j // 64], 128),
    "pairs": (lambda i, j, x: x[i, 2 * j] - x[i, 2 * j + 1], 40),
    "neighbours": (lambda i, j, x: x[i, j + 3] - x[i, j + 16], 64),
    "mirror": (lambda i, j, x: x[i, 63 - j], 64),
    "repeat": (lambda i, j, x: x[i, j % 8], 48),
    "one row": (lambda i, j, x: x[3, j // 2], 64),
    "rows twice": (lambda i, j, x: x[i // 2, j], 32),
    "rows and columns": (lambda i, j, x: x[i + 5, j // 2], 64),
    "rows below": (lambda i, j, x: x[i + 1, j] - x[i + 8, j] + 2 * x[i + 6, j], 40),
    "a cross": (lambda i, j, x: x[i, j + 1] + x[i + 2, j + 1] - x[i + 1, j] - x[i + 1, j + 2] + x[i + 1, j + 1], 64),
    "crowded shifts": (lambda i, j, x: x[i + 3, 3 * j] - x[i + 7, 3 * j + 1], 32),
}


@pytest.mark.parametrize("dtype", [np.int32, large(BF16)], ids=str)
@pytest.mark.parametrize(
    "name", [name if name in ("halves", "pairs", "rows twice", "a cross") else large(name) for name in READS]
)
def test_reads(name, dtype):
    formula, columns = READS[name]
    x = numbers(48, 96, dtype=dtype, low=-50, high=50)  # so that sums of five are exact in bfloat16
    elementwise(formula, (40 if HAS_LIBTTSIM else 12, columns), dtype, x)


@pytest.mark.parametrize("seed", [0, *map(large, range(1, 24))])
def test_shifted_windows(seed):
    rng = np.random.default_rng(seed)
    dtype, size = (np.int32, BF16, np.float32)[seed % 3], rng.integers(2, 80 if seed else 24, 2).tolist()
    corners = rng.integers(0, 40, (3, 2)).tolist()
    x = numbers(*(np.max(corners, 0) + size).tolist(), dtype=dtype, low=-40, high=40)
    elementwise(lambda i, j, x: sum(x[i + down, j + across] for down, across in corners), tuple(size), dtype, x)


@pytest.mark.parametrize("dtype", [np.float32, large(BF16)], ids=str)
def test_shifted_rows_of_reductions_and_at_edges(dtype):
    def fill(out, x):
        for i, j in cl.parallel(34, 32):
            out[i, j] = cl.where(i > 1, x[i - 2, j], 7)

    x = numbers(37, 32, dtype=dtype)
    np.testing.assert_array_equal(
        in_blocks(fill, (34, 32), dtype, x)[0], np.concatenate([np.full((2, 32), 7, dtype), x[:32]])
    )
    got, _ = in_blocks(lambda out, x: out.store(x[3:].max(0)), (32,), dtype, x)
    np.testing.assert_array_equal(got, x[3:].max(0))


def test_nibbles_with_scales():
    codes, scales = numbers(32, 32, dtype=np.uint8, low=0, high=256), numbers(32, 2)
    elementwise(lambda i, j, c, s: (c[i, j // 2] >> 4 * (j % 2) & 15) * s[i, j // 32], (32, 64), "f4", codes, scales)


RESHAPES = [((16, 64), (16, 2, 32)), large((40, 2, 32), (40, 64)), large((32, 64), (64, 32)), large((2048,), (32, 64))]


@pytest.mark.parametrize("dtype", [BF16, large(np.float32)], ids=str)
@pytest.mark.parametrize(("before", "after"), [*RESHAPES, large((16, 48), (64, 12))], ids=str)
def test_reshapes(before, after, dtype):
    x = numbers(*before, dtype=dtype, low=-100, high=100)
    got, slow = in_blocks(lambda out, x: out.store(x.reshape(after)), after, dtype, x)
    np.testing.assert_array_equal(got, x.reshape(after))
    assert slow == []


@pytest.mark.parametrize("dtype", [BF16, large(np.int16)], ids=str)
def test_writes_of_rows(dtype):
    def fill(out, x):
        for i, j in cl.parallel(12, 32):
            out[2 * i, j] = x[i, j]
        for i, j in cl.parallel(12, 32):
            out[2 * i + 1, j] = -x[i, j]

    got, slow = in_blocks(fill, (24, 32), dtype, x := numbers(12, 32, dtype=dtype))
    np.testing.assert_array_equal(got, np.stack([x, -x], 1).reshape(24, 32))
    assert slow == []


@pytest.mark.parametrize("dtype", [np.int32, large(np.uint32), large(np.int8), large(np.uint16)], ids=str)
def test_integer_arithmetic_of_two_blocks(dtype):
    info = np.iinfo(dtype)
    x, y = (numbers(12, 32, dtype=dtype, seed=seed, low=info.min, high=info.max + 1) for seed in (0, 1))
    counts = numbers(12, 32, low=-2, high=36, dtype=dtype)
    elementwise(lambda i, j, x, y: x[i, j] * y[i, j], x.shape, dtype, x, y)
    elementwise(lambda i, j, x, n: (x[i, j] << n[i, j]) ^ (x[i, j] >> n[i, j]), x.shape, dtype, x, counts)


@pytest.mark.parametrize("divisor", [7, large(3), large(1000), large(32767), large(40000)])
def test_division_of_small_numbers(divisor):
    x = np.arange(1 << 15, dtype=np.int32)[:: 1 if HAS_LIBTTSIM else 64].reshape(-1, 32)
    formula = lambda i, j, x: (x[i, j] & 32767) // divisor << 16 | (x[i, j] & 32767) % divisor  # noqa: E731
    elementwise(formula, x.shape, np.int32, x)


@pytest.mark.parametrize("dtype", [np.int32, large(np.uint32), large(np.int8), large(np.uint8)], ids=str)
def test_casts_between_floats_and_integers(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    edges = [0, 0.99, 1, 127.5, 128, 128.5, 255.9, 256, 2**24 + 2, 2**31 - 128, 2**31, 2**32 - 256, 2**32, 1e30, np.inf]
    x = np.float32([*edges, np.nan, *np.negative(edges), -np.nan])
    got, slow = in_blocks(lambda out, x: out.store(x.astype(dtype)), x.shape, dtype, x)
    np.testing.assert_array_equal(got, np.nan_to_num(np.trunc(x.astype(float))).clip(low, high))
    n = numbers(64, dtype=dtype, low=low, high=high + 1)
    back, also = in_blocks(lambda out, x: out.store(x.astype(cl.float32)), n.shape, np.float32, n)
    np.testing.assert_array_equal(back, n.astype(np.float32))
    assert slow + also == []


def test_a_short_loop_with_more_operands_than_dst_holds():
    def total(i, j, x):
        result = x[0, i, j]
        for k in range(1, 11):
            result = result * 2 - x[k, i, j]
        return result

    elementwise(total, (12, 32), np.float32, numbers(11, 12, 32))


def test_an_index_that_is_checked_leaves_the_arithmetic_to_the_vector_unit():
    def fill(out, x, rows):
        for i, j in cl.parallel(12, 32):
            out[i, j] = x[rows[i], j] * 2

    x, rows = numbers(12, 32), numbers(12, dtype=np.int32, low=0, high=12)
    got, slow = in_blocks(fill, x.shape, x.dtype, x, rows)
    np.testing.assert_array_equal(got, 2 * x[rows])
    assert slow == []
    rows[7] = 12
    with pytest.raises(cl.BoundsError, match=r"index \[12, \d+\] is outside"):
        in_blocks(fill, x.shape, x.dtype, x, rows)
