"""Maps, reductions, scans and scalar operations."""

import ml_dtypes
import numpy as np
import pytest
from blockwise import blockwise
from gpu import PRESENT, assemble, cases, needs_gpu
from random_kernels import random_case

import corelane as cl
from corelane.codegen.cuda import layouts
from corelane.codegen.cuda.architecture import SM_80
from corelane.codegen.cuda.compiler import generate
from corelane.codegen.cuda.plan import Context
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DTYPES
from corelane.dataflow.ir.operations import OPERATIONS
from corelane.runtime.targets.cuda import CUDA
from corelane.runtime.targets.interpreter import interpret
from corelane.runtime.targets.registry import Job


@needs_gpu
@pytest.mark.parametrize("seed", range(150 if PRESENT else 1))
def test_random_kernels(gpu, seed):
    random_case(seed).check()


@pytest.mark.parametrize("threads", [32, 128, 384])
def test_a_layout_gives_every_element_one_owner(threads):
    bases = layouts.radices(threads)
    made = [layouts.blocked(shape, threads, run) for shape in [(7,), (3, 1, 50), (40, 96), (2, 4096)] for run in (1, 8)]
    made += [layouts.blocked((33, 64), threads, 4, square=True)]
    made += [layouts.accumulator(*shape, threads, 8, True) for shape in [(16, 8), (192, 40), (64, 256)]]
    for layout in made:
        owners, spare = np.zeros([axis.size for axis in layout], int), layouts.spare_digits(layout, threads)
        for digits in np.ndindex(*(1 if n in spare else base for n, base in enumerate(bases))):
            cells = np.array(layouts.cells(layout)) + [np.dot(digits, axis.strides) for axis in layout]
            np.add.at(owners, tuple(cells[(cells < owners.shape).all(axis=1)].T), 1)
        assert (owners == 1).all(), layout


SHAPES = cases([(3, 1000)], (40, 24), (1, 8192), (300, 7), (128, 128), (5, 6, 70), (700, 300), (2, 50000))


@pytest.mark.parametrize("axis", cases([-1], 0))
@pytest.mark.parametrize("shape", SHAPES)
def test_reductions_and_scans(gpu, shape, axis):
    def body(p):
        shifted = p - p.max(axis=axis, keepdims=True)
        return shifted * shifted.sum(axis=axis, keepdims=True) + cl.scan("add", p, axis, reverse=True) + p.min()

    x = np.random.default_rng(0).integers(-1000, 1000, shape).astype(np.int32)
    shifted = x - x.max(axis, keepdims=True)
    want = shifted * shifted.sum(axis, keepdims=True) + np.flip(np.flip(x, axis).cumsum(axis), axis) + x.min()
    np.testing.assert_array_equal(blockwise(body, x), want.astype(np.int32))


def test_what_shared_memory_cannot_hold_goes_to_global_memory(gpu):
    x = np.random.default_rng(0).standard_normal((300, 256), np.float32)
    np.testing.assert_array_equal(blockwise(lambda p: p.T * 2, x, shape=(256, 300)), x.T * 2)
    assert "is in global memory: shared memory is full" in gpu.notes


def every_operation(dtype):
    """A kernel with a row of results for each operation and each cast on a type, and samples for it."""
    special = [0.0, -0.0, 1, -1, 0.75, -2.5, 3, 7.25, -40, 100, 1e-30, 1e30, np.inf, -np.inf, np.nan, 1e-3]
    with np.errstate(all="ignore"):
        if dtype.is_float:
            values = np.array(special, np.float32).astype(dtype.numpy)
        else:
            values = np.array([0, 1, -1, 2, 3, -7, 8, 31, 32, 64, 100, -128, 255, 77, *dtype.limits], object)
            values = (values % (1 << 64)).astype(np.uint64).astype(dtype.numpy)
    arrays, i = [np.repeat(values, 16), np.tile(values, 16)], ir.Var("i")
    a, b = tensors = [ir.Tensor(name, dtype, (ex.index(256),), (ex.ONE,)) for name in "ab"]
    x, y = ir.Load(a, (i,)), ir.Load(b, (i,))
    rows = [row for row in OPERATIONS.values() if row.accepts(dtype) and row.takes != "mx" and not dtype.is_narrow]
    results = {row.name: ex.op(row.name, *(x, y)[: row.arity]) for row in rows}
    results |= {f"to_{name}": ex.cast(x, other) for name, other in DTYPES.items()}
    body = []
    for name, value in results.items():
        tensors.append(ir.Tensor(name, value.dtype, a.shape, a.strides))
        body.append(ir.Store(tensors[-1], (i,), value))
        arrays.append(np.ones(256, value.dtype.numpy))
    for op in ("add", "min", "max", "and", "or", "xor", "exchange"):
        if op == "exchange" or OPERATIONS[op].accepts(dtype):
            tensors.append(ir.Tensor(f"atomic_{op}", dtype, a.shape, a.strides))
            body.append(ir.Atomic(op, tensors[-1], (i,), y))
            arrays.append(arrays[0].copy())
    loop = ir.For(i, ex.ZERO, ex.index(256), ex.ONE, tuple(body))
    program = ir.Program("compute", "compute", (ir.Map((ir.Var("once"),), (1,), (loop,)),))
    return ir.Kernel("operations", tuple(tensors), (), (ir.Launch((1, 1), (program,)),)), arrays


@pytest.mark.parametrize("name", DTYPES)
def test_every_operation_on_every_type(name):
    """LLVM ends the process on an operation that this machine lacks, so all that we can emit are tried."""
    kernel, arrays = every_operation(DTYPES[name])
    ptx = generate(Context(kernel, SM_80)).files["ptx"].decode()
    assert ".extern .func" not in ptx
    assemble(ptx.encode())
    if PRESENT:
        wanted, job = [array.copy() for array in arrays], Job(kernel, CUDA.default_mesh(None))
        interpret(kernel, wanted, {})
        CUDA.load(job, CUDA.build(job, False))([array.ctypes.data for array in arrays], [], arrays)
        for tensor, got, want in zip(kernel.tensors, arrays, wanted, strict=True):
            if not tensor.dtype.is_float:
                np.testing.assert_array_equal(got, want, err_msg=tensor.name)
                continue
            limit = 1e-12 if tensor.dtype.bits == 64 else 2e-6
            np.testing.assert_allclose(got.astype("f8"), want.astype("f8"), limit, 1e-37, err_msg=tensor.name)


def test_a_quotient_that_is_floored_is_exact_even_if_only_narrow_floats_are_written(gpu):
    divisors = np.arange(1, 257, dtype=np.float32).reshape(16, 16)
    got = blockwise(lambda p, q: cl.math.floor(p / q), divisors * 7, divisors, dtype=ml_dtypes.bfloat16)
    assert (got == 7).all()


def test_the_quick_sigmoid_is_within_a_rounding_everywhere(gpu):
    x = np.array([*np.linspace(-85, 85, 250), -np.inf, np.inf, -200, -1e30, 1e30, 0], np.float32).reshape(16, 16)
    got = blockwise(lambda p: cl.math.sigmoid(p), x, dtype=ml_dtypes.bfloat16)
    np.testing.assert_allclose(
        got.astype("f8"), np.exp(-np.logaddexp(0, -x.astype("f8"))), rtol=2**-8 + 1e-5, atol=1e-38
    )


def test_quick_forms_are_chosen_for_each_value(gpu):
    @cl.kernel(grid=(1, 1))
    def both(x, narrow, wide):
        @cl.compute
        def compute():
            for i in cl.parallel(1024):
                narrow[i] = cl.math.rsqrt(x[i])
                wide[i] = cl.math.sigmoid(x[i])

    x, narrow, wide = np.linspace(0.01, 9, 1024, dtype="f4"), np.zeros(1024, "f2"), np.zeros(1024, "f4")
    both(x, narrow, wide)
    np.testing.assert_allclose(narrow, x.astype("f8") ** -0.5, rtol=1e-3)
    np.testing.assert_allclose(wide, 1 / (1 + np.exp(-x.astype("f8"))), rtol=1e-6)
    assert b"rsqrt.approx" in gpu.last.files["ptx"] and b"rcp.approx" not in gpu.last.files["ptx"]
