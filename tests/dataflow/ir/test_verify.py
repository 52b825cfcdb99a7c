"""The verifier rejects IR that breaks a rule, and the pass manager names the pass that made it."""

from dataclasses import replace

import pytest

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import bfloat16, bool_, float32, int8, int32, int64
from corelane.dataflow.ir.expressions import ONE, TRUE, ZERO, whole
from corelane.dataflow.ir.verify import InvalidIR, verify
from corelane.dataflow.passes.manager import PassContext, run_passes

i, x, half = ir.Var("i"), ir.Var("x", float32), ir.Var("half", bfloat16)
tensor = ir.Tensor("tensor", float32, (ex.index(8),) * 2, (ex.index(8), ONE))
a, b, c, row = (ir.Buffer(name, float32, shape) for name, shape in zip("abcr", [(4, 4)] * 3 + [(4,)], strict=True))
ring, semaphore = ir.Ring("ring", float32, (4, 4), 2), ir.Semaphore("semaphore")
slot, far, here = ir.Slot("slot", ring), ir.Region(tensor, (ZERO, ZERO), (4, 4), (0, 1)), ir.Cores(ZERO, ZERO)
SOUND = (
    ir.Reserve(slot),
    ir.Copy(far, whole(slot)),
    ir.For(i, ZERO, ex.index(4), ONE, (ir.Store(row, (i,), x), ir.If(TRUE, (ir.Break(),)))),
    ir.Matmul(whole(c), whole(a), replace(whole(b), axes=(1, 0)), False),
    ir.Reduce("add", whole(row), whole(c), 1),
)


def kernel_of(*bodies, role="datamovement", **changes):
    programs = tuple(ir.Program(f"p{k}", role, body) for k, body in enumerate(bodies))
    return ir.Kernel("k", (tensor,), (), (replace(ir.Launch((1, 1), programs, (ring,), (semaphore,)), **changes),))


def test_sound_ir_passes():
    assert verify(kernel_of(SOUND)) is None


BROKEN = {
    "constant fits": ir.Assign(ir.Var("small", int8), ir.Const(200, int8)),
    "row of the table": ir.Assign(x, ir.Op("add", (x,), float32)),
    "operands share": ir.Assign(x, ir.Op("add", (x, i), float32)),
    "takes this type": ir.Assign(half, ir.Op("neg", (half,), bfloat16)),
    "operation's type": ir.Assign(x, ir.Op("lt", (x, x), float32)),
    "both sides": ir.Assign(x, ir.Where(TRUE, x, i, float32)),
    "keeps the width": ir.Assign(i, ir.Cast(x, int64, bitwise=True)),
    "index for each axis": ir.Assign(x, ir.Load(a, (ZERO,))),
    "indices are int64": ir.Store(row, (ir.Const(0, int32),), x),
    "a pad has": ir.Assign(x, ir.Load(row, (ZERO,), ZERO)),
    "value of its type": ir.Assign(x, i),
    "has two types": ir.Assign(ir.Var("x"), i),
    "stored value": ir.Store(row, (ZERO,), i),
    "condition is a bool": ir.If(i, ()),
    "bounds have one type": ir.For(i, ZERO, ir.Const(4, int32), ONE, ()),
    "integer steps": ir.For(i, ZERO, ONE, ZERO, ()),
    "never assigns its index": ir.For(i, ZERO, ONE, ONE, (ir.Assign(i, ONE),)),
    "inside a loop": ir.While(TRUE, (ir.Map((i,), (4,), (ir.Break(),)),)),
    "holds scalar statements": ir.Map((i,), (4,), (ir.Push(ring),)),
    "one index for each axis": ir.Map((i, i), (4, 4), ()),
    "axes are its memory's": ir.Print((replace(whole(a), axes=(0, 2)),)),
    "are transposed": ir.Copy(replace(far, axes=(1, 0)), whole(a)),
    "are local": ir.Matmul(whole(c), far, whole(b), False),
    "operands chain": ir.Matmul(whole(c), replace(whole(a), shape=(4, 2)), whole(b), False),
    "product's shape": ir.Matmul(replace(whole(c), shape=(2, 4)), whole(a), whole(b), False),
    "shares no memory": ir.Matmul(whole(a), whole(a), whole(b), True),
    "one of its axes": ir.Reduce("add", whole(row), whole(a), 2),
    "source's shape": ir.Scan("add", whole(row), whole(a), 0),
    "keeps its shape": ir.Copy(far, whole(row)),
    "at most one end": ir.Copy(far, far),
    "lands in a slot": ir.Copy(whole(a), whole(b), cores=here),
    "only a shared load": ir.Copy(far, whole(slot), cores=here),
    "coordinates are int64": ir.Signal(semaphore, "add", ONE, ir.Cores(ZERO, x)),
    "semaphores are int64": ir.SemaphoreWait(semaphore, "eq", ir.Const(True, bool_)),
    "`other` is not declared": ir.Pop(replace(ring, name="other")),
    "nothing binds `loose`": ir.Print((whole(ir.Slot("loose", ring)),)),
    "called `a`": ir.Print((whole(replace(a)),)),
}


@pytest.mark.parametrize("rule", BROKEN)
def test_a_broken_statement(rule):
    with pytest.raises(InvalidIR, match=rule):
        verify(kernel_of((*SOUND, BROKEN[rule])))


@pytest.mark.parametrize(
    ("kernel", "rule"),
    [
        (kernel_of((), (), role="compute"), "at most one program computes"),
        (kernel_of(SOUND, SOUND), "belongs to one program"),
        (kernel_of((), grid=(0, 1)), "has cores"),
        (kernel_of((), rings=(replace(ring, depth=0),)), "has slots"),
        (replace(kernel_of(()), tensors=(replace(tensor, shape=(i, i)),)), "come from the kernel's scalars"),
        (replace(kernel_of(()), tensors=(replace(tensor, strides=()),)), "stride for each axis"),
    ],
)
def test_a_broken_kernel(kernel, rule):
    with pytest.raises(InvalidIR, match=rule):
        verify(kernel)


def test_the_tests_verify_after_every_pass():
    def careless(kernel, context):
        return walk.with_programs(kernel, lambda _, program: program.body[1:])

    with pytest.raises(InvalidIR, match="after careless: nothing binds `slot`"):
        run_passes(kernel_of(SOUND), [careless], PassContext())
