"""Python's meaning, kept by the front end. Most tests run one function both as a kernel and as plain Python."""

import collections
import dataclasses
import math

import ml_dtypes
import numpy as np
import pytest
import torch
from blockwise import blockwise, poisoned

import corelane as cl
from corelane.dataflow.frontend.engine import promotion
from corelane.dataflow.ir import dtypes

X = np.arange(12, dtype=np.int64).reshape(3, 4) - 3


def first_multiple(n, k):
    for i in range(1, 50):
        for j in range(3):
            if (i + j) * k >= n:
                return i * 10 + j
    return -1


def sign_word(n):
    if n < 0:
        return -1
    if n == 0:
        return 0
    return 1


def collatz(x, n):
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return x + steps


def fibonacci(x, n):
    a, b = x * 0, x * 1
    for _ in range(n):
        a, b = b, a + b
    return a


def early_returns(x, n):
    return x * first_multiple(n * 9, 4) + sign_word(n - 7) + sign_word(n)


def skipping(x, n):
    total = 0
    for i in reversed(range(n)):
        if i % 3 == 0:
            continue
        if i < 2:
            break
        total += i
    for count, i in enumerate(range(n, 20, 4), 1):
        total += count * i
    return x + total


def tables(x, n):
    rows = [x[i] * (i + 1) for i in range(3)]
    total = x[0] * 0
    for i in range(3):  # indexing a list makes this unroll
        total = total + rows[i]
    return total + (5, 6, 7)[n % 3] + {"k": n}["k"] + x


def logic(x, n):
    inside = n in (1, 7) and not (n, 2) == (3, 2)  # noqa: SIM201
    return x + (n or 5) + (0 < n <= 7) + inside + max(n, 3, x[0, 0]) + divmod(-n, 3)[1]


def closures(x, n):
    def scaled(by=2, *extra, **named):
        return x * by + sum(extra) + named.get("shift", 0)

    return scaled() + scaled(n, 1, 2, shift=n) + (lambda v: v[::])(x)


def read_before_overwrite(x, n):
    y = x + 0
    before, doubled = y[0, 1], y * 2
    y[0, 1] = 100
    y[1:] = y[:-1]
    return y + before + doubled


def guarded_index(x, n):
    return x + (x[0, n] if n < 4 else -1) + (n < 4 and x[0, n] > 0)


def product_in_place(x, n):
    y, shift = x + 0, (x[:2].T @ x[1:]) % 2
    for _ in range(n):
        y @= shift
    return y


def bump(y):
    y += 1
    return 1


def operands_are_read_in_order(x, n):
    y = x + 0
    first, _ = y[0, 1], bump(y)
    y[0, 0] += bump(y)
    y[bump(y), 1] = y[2, 2]
    return y * 2 + bump(y) + first + (y[1, 1] < y[1, 1] + bump(y)) + max(y[0, 0], bump(y))


Pair = collections.namedtuple("Pair", "block number")


def containers_keep_values(x, n):
    y = x + 0
    pair, numbers, named, copy = Pair(y * 2, y[0, 1]), list(y[1]), dict(v=y + n), +y  # noqa: C408
    for number in (y[0, 0], y[0, 1]):
        y += number
    for row in y * 1:
        y += row
    return pair.block + pair.number + numbers[2] + named["v"] + copy + (lambda **k: bump(y) * k["v"])(v=y * 1)


def overwrites_its_own_index(x, n):
    y = x[:, None, :, None] * x[0] * x[:, :1, None] * 0
    y[y[0, 0, 0, 0]] = 1
    return x + y[0].sum()


def truths_count(x, n):
    return x + ((n > 0) + (n > 1)) * 10 + ((n > 3) - (n > 0))


def ranges_contain(x, n):
    return x + (n in range(1, 1000, 4)) + 2 * (3 in range(n)) + 4 * (n in range(9, 1, -2)) + divmod(20, n)[1]


def position_of(n):
    for i in range(10):
        if i == n:
            return i
    assert False, "not found"  # noqa: B011


def searches(x, n):
    return x + position_of(n) + round(math.pow(2, n))


@dataclasses.dataclass
class Affine:
    scale: int

    def __call__(self, x, n):
        if n > 2:
            x = x * self.scale
        return x + 1


@pytest.mark.parametrize(
    "function",
    [
        collatz,
        fibonacci,
        early_returns,
        skipping,
        tables,
        logic,
        closures,
        read_before_overwrite,
        guarded_index,
        product_in_place,
        operands_are_read_in_order,
        containers_keep_values,
        overwrites_its_own_index,
        truths_count,
        ranges_contain,
        searches,
        Affine(3),
    ],
)
def test_same_as_python(function, target):
    for n in (1, 7):
        np.testing.assert_array_equal(blockwise(function, X, n=n, target=target), function(X, n))


def test_a_variable_widens_to_hold_what_a_loop_adds(target):
    def total(x, n):
        result = 0
        for i in range(n):
            result += x[i, 0] / 2
        return result + math.sqrt(n + 1)

    assert (blockwise(total, X, n=3, dtype=np.float32, target=target) == 3.5).all()


def test_a_literal_keeps_its_value_beside_a_narrower_type(target):
    def sentinels(x, n):
        found, least = -1, 1000
        if n > 5:
            found = x[0]
        for i in range(n):
            least = min(least, x[i])
        out = cl.empty(5, cl.float32)
        out[0], out[1], out[2], out[3] = found, least, x[1] % 256, x[0] if n > 5 else -1
        out[4] = cl.where(n > 5, x[0].astype(cl.float16), -(2.0**100))
        return out

    out = blockwise(sentinels, np.array([250, 240], np.uint8), n=2, shape=5, dtype=np.float32, target=target)
    assert out.tolist() == [-1, 240, 240, -1, -(2.0**100)]


def test_cdiv_of_unsigned_numbers(target):
    x = np.array([1, 4, 5, 2**32 - 1], np.uint32)
    assert blockwise(lambda x: cl.cdiv(x, 4) + cl.cdiv(9, x), x, target=target).tolist() == [10, 4, 4, 2**30 + 1]


def test_lambdas_on_one_line_are_told_apart():
    one, two, scaled = lambda x: 1, lambda x: 2, lambda x: x * 10
    got = blockwise(lambda x: scaled(x) + one(x) - two(x), X, target="interpreter")
    np.testing.assert_array_equal(got, X * 10 - 1)


def test_a_change_in_a_class_or_a_deque_compiles_again():
    class Options:
        scale = 2

    queue, out = collections.deque([1]), np.zeros(1)

    @cl.kernel(grid=(1, 1), target="interpreter")
    def kernel(out: cl.Tensor(1), options):
        @cl.compute
        def compute():
            out[0] = options.scale * queue[0]

    for scale, first in ((2, 1), (3, 1), (3, 5)):
        Options.scale, queue[0] = scale, first
        kernel(out, Options())
        assert out[0] == scale * first


def test_a_slice_of_cores_may_count_from_the_end():
    @cl.kernel(grid=(1, 3), target="interpreter")
    def kernel(out):
        ready, (_, me) = cl.Semaphore(np.int64(4)), cl.core()

        @cl.datamovement
        def signal():
            if me == 2:
                ready.increment(to=(0, slice(None, -1)))
            else:
                ready.wait(5)
                out[me] = 1

    kernel(out := np.zeros(2))
    assert out.tolist() == [1, 1]


def test_a_helper_on_constants_gives_a_constant():
    def next_power_of_two(n):
        power = 1
        while power < n:
            power *= 2
        return power

    assert (blockwise(lambda x: cl.full(next_power_of_two(5), 1).sum(), X) == 8).all()


NAMES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


@pytest.mark.parametrize("left", NAMES)
def test_promotion_is_torchs(left):
    def operand(name, rank):
        if rank == promotion.LITERAL:
            return {"bool": True, "int64": 1, "float32": 1.0}.get(name)
        return torch.ones((2,) * (rank == promotion.BLOCK), dtype=getattr(torch, name))

    for right in NAMES:
        for rank in (promotion.LITERAL, promotion.SCALAR, promotion.BLOCK):
            if (other := operand(right, rank)) is not None:
                kinds = [(dtypes.as_dtype(left), promotion.BLOCK), (dtypes.as_dtype(right), rank)]
                ours = promotion.like_torch([promotion.Typed(*kind) for kind in kinds], arithmetic=False)
                assert ours is dtypes.as_dtype(torch.result_type(operand(left, promotion.BLOCK), other))


def test_narrow_floats_round_only_on_a_store(target):
    x = np.full(4, 256, ml_dtypes.bfloat16)
    assert (blockwise(lambda x: x + 1 + 1, x, target=target) == 258).all()
    assert (blockwise(lambda x: (x + 1).astype(cl.bfloat16) + 1, x, target=target) == 256).all()


def test_reductions_and_scans(target):
    x = np.random.default_rng(0).standard_normal((3, 5, 70)).astype(np.float32)
    x[1, 2, 69] = np.nan

    def several(x):
        return (
            x.max(axis=(0, 2), keepdims=True) + x.sum(axis=1)[:, None] + x.min(axis=0) + (x > 3).any(axis=2)[..., None]
        )

    np.testing.assert_allclose(blockwise(several, x, target=target), several(x), atol=1e-5)
    backwards = blockwise(lambda x: cl.scan("max", x, 2, reverse=True), x, target=target)
    np.testing.assert_array_equal(backwards, np.maximum.accumulate(x[..., ::-1], axis=2)[..., ::-1])


def test_print(target, capsys):
    def talk(x, n):
        for i in range(n):
            print("iteration", i, f"of {n}:", x[i] * 0.5, (x[i, 0] > 0, "!"))
        return x

    blockwise(talk, X, n=2, target=target)
    assert (
        capsys.readouterr().out
        == "iteration 0 of 2: [-1.5 -1.  -0.5  0. ] (False, !)\niteration 1 of 2: [0.5 1.  1.5 2. ] (True, !)\n"
    )


def test_launches_follow_each_other_and_atomics_add_up(target):
    @cl.kernel(grid=(3, 3), target=target)
    def histogram(values, counts, out):
        @cl.compute
        def tally():
            for i in cl.distribute(values.shape[0], 1):
                if i < values.shape[0]:
                    cl.atomic("add", counts, values[i], 1)

        cl.next_launch(grid=(1, 1))

        @cl.compute
        def double():
            for i in cl.parallel(counts.shape[0]):
                out[i] = 2 * counts[i] + counts.get(i - 1, pad=100)

    values = np.random.default_rng(0).integers(0, 20, 500)
    counts, out = np.zeros(20, np.float32), poisoned(20, np.float32)
    histogram(values, counts, out)
    expected = np.bincount(values)
    np.testing.assert_array_equal(out, 2 * expected + np.append(100, expected[:-1]))


def test_a_slot_and_its_copy_can_be_carried_through_a_loop(target):
    @cl.kernel(grid=(1, 1), target=target)
    def prefetching(x, out):
        ring = cl.CircularBuffer((4,), x.dtype, depth=3)

        @cl.datamovement
        def read():
            arriving = cl.copy(x.block(0), ring.reserve())
            for i in range(1, 5):
                arriving.wait()
                ring.push()
                arriving = cl.copy(x.block(i), ring.reserve())
            arriving.wait()
            ring.push()

        @cl.compute
        def differences():
            previous = ring.wait()
            for i in range(4):
                current = ring.wait()
                out[i] = (current - previous).sum()
                previous.pop()
                previous = current
            previous.pop()

    x, out = np.arange(20) ** 2, poisoned(4, np.int64)
    prefetching(x, out)
    np.testing.assert_array_equal(out, np.diff(x.reshape(5, 4).sum(axis=1)))


def test_leaving_a_with_early_still_pops(target):
    @cl.kernel(grid=(1, 1), target=target)
    def search(x, out):
        ring = cl.CircularBuffer((1,), x.dtype, depth=1)

        def find_negative():
            while True:
                with ring.wait() as block:
                    if block[0] == 0:
                        continue
                    if block[0] < 0:
                        return block[0]

        @cl.datamovement
        def read():
            for i in range(x.shape[0]):
                with ring.reserve() as slot:
                    slot[0] = x[i]

        @cl.compute
        def find():
            for i in range(2):
                out[i] = find_negative()

    out = poisoned(2, np.int64)
    search(np.array([1, 0, -5, 0, 2, -9]), out)
    assert out.tolist() == [-5, -9]


def test_kernels_defined_in_ipython():
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell(user_ns={"cl": cl, "out": np.zeros(1)})
    cell = "@cl.kernel(grid=(1, 1))\ndef k(out):\n    @cl.compute\n    def f():\n        out[0] = 7\nk(out)"
    shell.run_cell(cell).raise_error()
    assert shell.user_ns["out"][0] == 7


def test_a_slice_may_start_at_a_narrow_integer(target):
    def window(x, n):
        start = n.astype(cl.int32)
        stop = start + 2
        return x[:, start:stop]

    np.testing.assert_array_equal(blockwise(window, X, shape=(3, 2), n=1, target=target), X[:, 1:3])
