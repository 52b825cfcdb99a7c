"""The early dialect."""

import numpy as np
import pytest
from ttl_harness import adapted, run_edited

import corelane as cl
from corelane.compat.ttlang.ttl_api import (
    CircularBuffer,
    Program,
    TensorAccessor,
    compute,
    core_index,
    datamovement,
    dma,
    pykernel_gen,
)
from corelane.compat.ttlang.utils.correctness import assert_allclose, assert_pcc, assert_with_ulp
from corelane.dataflow import ir
from corelane.dataflow.ir import walk
from corelane.inspection.checking import first_launch

THREE_WIDE = {r"grid=\(2, 2\)": "grid=(3, 3)", "128": "192"}
VARIANTS = {"unchanged": {}, "3x3": {**THREE_WIDE, "GK = 2": "GK = 3"}, "factors": {r"\(1, 1\),": "(2, 2),"}}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_reference_matmul(variant, target, shared, tmp_path, capsys):
    script = run_edited(shared / "programs/custom_dm_matmul.py", tmp_path, VARIANTS[variant], target)
    assert capsys.readouterr().out == "Passed\n"
    np.testing.assert_allclose(script["out"], script["lhs"].double() @ script["rhs"].double(), atol=1e-4)


def test_the_reference_matmul_miscounts_on_other_grids(shared, tmp_path):
    with pytest.raises((cl.DeadlockError, cl.RaceError), match=r"custom_dm_matmul.py:\d+"):
        run_edited(shared / "programs/custom_dm_matmul.py", tmp_path, THREE_WIDE, "interpreter")


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def resident(store, factors=(2, 2)):
    """Calls `store(block, left, right)` for each step of a blocked matmul."""

    @pykernel_gen(grid=(2, 1), block_factors=[(factors[0], 3), (1, factors[1]), factors])
    def kernel(a, b, out, block_factors=None):
        high, wide = block_factors[2]
        left, right = TensorAccessor(a), TensorAccessor(b)

        @compute()
        def multiply(p: CircularBuffer, q: CircularBuffer, done: CircularBuffer):
            for _ in range(2):
                for _ in range(high * wide):
                    store(done.reserve(), p.pop(), q.pop())
                    done.pop()

        @datamovement()
        def read(p: CircularBuffer, q: CircularBuffer):
            for k in (0, 1):  # unrolled
                for n in range(high * wide):
                    dma(left[core_index(0) * high + n // wide, k], p.reserve()).wait()
                    dma(right[k, n % wide], q.reserve()).wait()

        return Program(multiply, read)(a, b, out)

    return kernel


def named_product(block, p, q):
    product = p @ q
    block.store(product)


def product_stored_twice(block, p, q):
    product = p @ q
    for _ in range(2):
        block.store(product)


@pytest.mark.parametrize("factors", [(1, 1), (2, 3)])
@pytest.mark.parametrize(
    ("store", "expected"),
    [
        (lambda block, p, q: block.store(p @ q), lambda a, b: a @ b),
        (named_product, lambda a, b: a @ b),
        (product_stored_twice, lambda a, b: 2 * a @ b),
        (lambda block, p, q: block.store(block + p @ q), lambda a, b: a @ b),
        (lambda block, p, q: block.store(-(p @ q)), lambda a, b: -a[:, 4:] @ b[4:]),
    ],
)
def test_only_a_stored_product_accumulates(store, expected, factors):
    a, b, out = random(16, 12), random(8, 18), np.full((16, 18), np.nan, np.float32)
    with adapted("host" if store is named_product else "interpreter"):
        resident(store, factors)(a, b, out)
    np.testing.assert_allclose(out, expected(a[:, :8], b), atol=1e-5)


def chosen_by_a_branch(block, p, q):
    if core_index(0) == 0:
        product = p @ q
    else:
        product = (2 * p) @ q
    block.store(product)


def a_product_on_one_core_only(block, p, q):
    block.store(p @ q if core_index(0) == 0 else 2 * (p @ q))


def carried_round_a_loop(block, p, q):
    value = block * 1
    for _ in range(core_index(0) + 1):
        block.store(value)  # the first iteration changes nothing
        value = p @ q


def operand_changed_meanwhile(block, p, q):
    left = p * 1
    product = left @ q
    left[...] = 0
    block.store(product)


def transposed(block, p, q):
    product = p @ q
    block.store(product.T)


@pytest.mark.parametrize(
    ("store", "expected"),
    [
        (chosen_by_a_branch, lambda whole, last: [whole[0], 2 * whole[1]]),
        (a_product_on_one_core_only, lambda whole, last: [whole[0], 2 * last[1]]),
        (carried_round_a_loop, lambda whole, last: [0 * whole[0], whole[1]]),
        (operand_changed_meanwhile, lambda whole, last: whole),
        (transposed, lambda whole, last: last.swapaxes(1, 2)),
    ],
)
def test_a_product_is_followed_through_names_and_branches(store, expected):
    a, b, out = random(16, 12), random(8, 8), np.full((16, 8), np.nan, np.float32)
    with adapted("host" if store is a_product_on_one_core_only else "interpreter"):
        resident(store, (1, 1))(a, b, out)
    whole, last = (a[:, :8] @ b).reshape(2, 8, 8), (a[:, 4:8] @ b[4:]).reshape(2, 8, 8)  # by core
    np.testing.assert_allclose(out, np.concatenate(expected(whole, last)), atol=1e-5)


def test_a_named_product_is_computed_straight_into_the_output():
    launch = first_launch(resident(named_product), random(16, 12), random(8, 18), random(16, 18))
    (product,) = walk.find(launch.compiled.kernel.launches[0].programs[-1].body, ir.Matmul)
    assert product.accumulate and isinstance(product.dst.memory, ir.Slot)


def test_slots_taken_under_a_branch_are_released_at_the_end_of_the_iteration(target):
    @pykernel_gen(grid=(1, 1), block_factors=[(8, 1), (8, 1)])
    def square_odd(a, out):
        source, sink = TensorAccessor(a), TensorAccessor(out)

        @compute()
        def square(p: CircularBuffer, done: CircularBuffer):
            for n in range(8):
                block = p.pop()
                if n % 2 == 0:
                    continue
                done.reserve().store(block * block)

        @datamovement()
        def read(p: CircularBuffer, done: CircularBuffer):
            for n in range(8):
                dma(source[n, 0], p.reserve()).wait()

        @datamovement()
        def write(p: CircularBuffer, done: CircularBuffer):
            for n in range(8):
                if n % 2:
                    dma(done.pop(), sink[n, 0]).wait()

        return Program(square, read, write)(a, out)

    a, out = random(8, 5), np.zeros((8, 5), np.float32)
    with adapted(target), pytest.warns(cl.KernelWarning, match="only in part"):
        square_odd(a, out)
    np.testing.assert_array_equal(out, a * a * (np.arange(8) % 2)[:, None])


def test_a_pop_first_pushes_the_threads_own_reservation(target):
    @pykernel_gen(grid=(1, 1), block_factors=[(4, 1), (4, 1)])
    def relay(a, out):
        source, sink = TensorAccessor(a), TensorAccessor(out)

        @datamovement()
        def move(p: CircularBuffer):
            for n in range(4):
                dma(source[n, 0], p.reserve()).wait()
                if n < 2:
                    dma(p.pop(), sink[1 - n, 0]).wait()
                else:
                    dma(p.pop(), sink[n, 0]).wait()

        return Program(move)(a, out)

    a, out = random(4, 5), np.full((4, 5), np.nan, np.float32)
    with adapted(target):
        relay(a, out)
    np.testing.assert_array_equal(out, a[[1, 0, 2, 3]])


def test_a_tensor_must_divide_into_its_blocks():
    with pytest.raises(cl.ArgumentError, match=r"`a` of shape \(15, 12\) does not divide into 4 x 3 blocks"):
        resident(named_product)(random(15, 12), random(8, 18), random(16, 18))


def test_a_kernel_must_return_its_program():
    with pytest.raises(cl.CompileError, match="return Program"):
        pykernel_gen(grid=(1, 1))(lambda a: None)(random(2, 2))


@pytest.mark.parametrize("check", [assert_allclose, assert_pcc, assert_with_ulp])
def test_the_assertions_can_fail(check):
    a = random(6, 6)
    check(a, a * np.float32(1 + 1e-7))
    for wrong in (a[::-1], a[:3], np.where(a > 1, np.float32("nan"), a)):
        with pytest.raises(AssertionError):
            check(a, wrong)


@pytest.mark.parametrize("factors", [2, (2, 1)])
def test_block_factors_are_pairs(factors):
    with pytest.raises(cl.CompileError, match="has \\(rows, columns\\) for each tensor"):
        pykernel_gen(grid=(1, 1), block_factors=factors)(lambda out: None)(random(2, 2))
