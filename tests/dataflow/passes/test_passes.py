import numpy as np
import pytest
from filling import check_filling

import corelane as cl
from corelane.dataflow import ir
from corelane.dataflow.ir import printer, walk
from examples.matmul import matmul


def compiled(kernel, *args):
    return kernel.lower(*args).compiled


def compute_statements(function):
    @cl.kernel(grid=(1, 1))
    def kernel(n: cl.int64):
        inputs, results = cl.CircularBuffer((8, 8), cl.float32), cl.CircularBuffer((8, 8), cl.float32)

        @cl.compute
        def compute():
            with inputs.wait() as x, results.reserve() as result:
                result.store(function(x, n))

    return list(walk.launch_statements(compiled(kernel, 1).job().kernel.launches[0]))


def test_a_chain_of_named_steps_is_one_map():
    def chain(x, n):
        scaled = x * 2
        shifted = scaled + n
        unused = cl.math.sin(shifted)  # noqa: F841
        squared = shifted * shifted
        return cl.math.exp(squared)

    statements = compute_statements(chain)
    assert sum(isinstance(s, ir.Map) for s in statements) == 1
    assert walk.find(statements, ir.Buffer) == []


def test_a_reassigned_accumulator_is_updated_in_place():
    def accumulate(x, n):
        acc = cl.zeros((8, 8))
        for _ in range(n):
            acc = acc + x @ x
        return acc * 2

    (loop,) = [s for s in compute_statements(accumulate) if isinstance(s, ir.For)]
    (step,) = loop.body
    assert isinstance(step, ir.Matmul) and step.accumulate


def test_only_doubtful_indices_are_guarded():
    def certain(x, n):
        y = cl.zeros((8, 8))
        for i, j in cl.parallel(8, 8):
            if j > 0:
                y[i, j] = x[(i + n) % 8, j - 1]
        return y

    assert not any(isinstance(s, ir.Check) for s in compute_statements(certain))
    assert sum(isinstance(s, ir.Check) for s in compute_statements(lambda x, n: x[n])) == 1


def test_the_ir_does_not_grow_with_tensors_or_grid():
    def lines(size, grid):
        a = np.broadcast_to(np.float32(0), (size, size))
        return printer.kernel(compiled(matmul.using(grid=grid), a, a, np.empty(a.shape, a.dtype)).kernel).splitlines()

    assert len(lines(2048, (2, 2))) == len(lines(16384, (16, 16)))
    assert any("acc += p_2 @ q_2" in line for line in lines(2048, (2, 2)))


@pytest.mark.parametrize("dtype", [cl.float32, cl.bfloat16, cl.int8, cl.int4, cl.bfloat8_b])
def test_a_mover_fills_blocks(dtype, target):
    check_filling(dtype, target=target)
