"""The IR verifier: the invariants that `nodes` states, as checks. A failure is the compiler's fault, not a user's."""

from __future__ import annotations

from collections import Counter

from corelane.dataflow import ir
from corelane.dataflow.errors import Span
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import printer, walk
from corelane.dataflow.ir.dtypes import bool_, int64
from corelane.dataflow.ir.operations import COMBINERS, OPERATIONS
from corelane.dataflow.ir.sharding import in_place


class InvalidIR(Exception):
    pass


def _require(holds: object, rule: str) -> None:
    if not holds:
        raise InvalidIR(rule)


def verify(kernel: ir.Kernel, when: str = "") -> None:
    """Raise InvalidIR, with the rule that is broken and the statement that breaks it."""
    where: tuple[Span, str] = kernel.span, f"kernel {kernel.name}"
    try:
        for tensor in kernel.tensors:
            _require(len(tensor.shape) == len(tensor.strides), "a tensor has a stride for each axis")
            sizes = walk.find((tensor.shape, tensor.strides), ir.Var)
            _require(set(sizes) <= set(kernel.scalars), "sizes and strides come from the kernel's scalars")
        for launch in kernel.launches:
            _launch(kernel, launch)
            for program in launch.programs:
                for statement, around in walk.nested(program.body):
                    where = statement.span, printer.headline(statement)
                    _placement(statement, [outer for outer, _ in around])
                    _statement(statement)
                    for part in walk.find(statement, (ir.Expr, ir.Region, ir.Cores), nested=False):
                        _part(part, statement)
    except InvalidIR as error:
        raise InvalidIR(f"{where[0]}: invalid IR {when}: {error}\n  {where[1]}") from None


def _launch(kernel: ir.Kernel, launch: ir.Launch) -> None:
    _require(min(launch.grid) > 0, "a grid has cores")
    _require(sum(program.role == "compute" for program in launch.programs) <= 1, "at most one program computes")
    _require(all(ring.depth > 0 for ring in launch.rings), "a ring has slots")
    declared: list[ir.Named] = [*kernel.tensors, *launch.rings, *launch.semaphores, *launch.pipes]
    buffers = [buffer for program in launch.programs for buffer in walk.find(program.body, ir.Buffer)]
    _require(len(set(buffers)) == len(buffers), "a buffer belongs to one program")
    for name, count in Counter(each.name for each in (*declared, *buffers)).items():
        _require(count == 1, f"two declarations are called `{name}`")
    for program in launch.programs:
        slots = walk.find(program.body, ir.Slot)
        used = walk.find(program.body, (ir.Tensor, ir.Ring, ir.Semaphore, ir.Pipe)) + [slot.ring for slot in slots]
        for each in used:
            _require(each in declared, f"`{each.name}` is not declared")
        bound = {s.slot for s in walk.statements(program.body) if isinstance(s, ir.Reserve | ir.Wait | ir.Rebind)}
        for slot in slots:
            _require(slot in bound, f"nothing binds `{slot.name}`")
        variables = {*kernel.scalars, *walk.find(program.body, ir.Var)}
        for name, count in Counter(var.name for var in variables).items():
            _require(count == 1, f"`{name}` has two types")


def _placement(s: ir.Stmt, around: list[ir.Stmt]) -> None:
    nests = [outer for outer in around if not isinstance(outer, ir.If)]
    if isinstance(s, ir.Break | ir.Continue):
        _require(nests and not isinstance(nests[-1], ir.Map), "a jump is inside a loop")
    if any(isinstance(outer, ir.Map) for outer in nests):
        _require(isinstance(s, ir.ScalarStmt), "a map holds scalar statements")
    counters = {var for outer in nests for var in walk.defined(outer)}
    _require(counters.isdisjoint(walk.defined(s)), "a loop's body never assigns its index")


def _indices(memory: ir.Memory, indices: tuple[ir.Expr, ...]) -> None:
    _require(len(indices) == len(memory.shape), "there is an index for each axis")
    _require(all(index.dtype is int64 for index in indices), "indices are int64")


def _part(node: ir.Expr | ir.Region | ir.Cores, s: ir.Stmt) -> None:
    match node:
        case ir.Const() | ir.Var() | ir.Cast() if node.dtype.is_packed:
            _require(False, "no value has a storage format")
        case ir.Const() if not node.dtype.is_float:
            _require(node == ex.const(node.value, node.dtype), "a constant fits its type")
        case ir.Op():
            row, dtype = OPERATIONS.get(node.name), node.args[0].dtype
            _require(row and row.arity == len(node.args), "an operation is a row of the table, with its arity")
            _require(all(arg.dtype is dtype for arg in node.args), "operands share one type")
            _require(row and row.accepts(dtype) and not dtype.is_narrow, "the operation takes this type")
            _require(row and node.dtype is (bool_ if row.gives_bool else dtype), "a result has its operation's type")
        case ir.Where():
            _require(node.condition.dtype is bool_, "a condition is a bool")
            _require(node.then.dtype is node.otherwise.dtype is node.dtype, "both sides of a choice have its type")
        case ir.Cast(bitwise=True):
            _require(node.value.dtype.bits == node.dtype.bits, "a bitcast keeps the width")
        case ir.Load():
            _indices(node.memory, node.indices)
            _require(node.pad is None or node.pad.dtype is node.dtype, "a pad has its memory's type")
        case ir.Cores():
            _require(all(part.dtype is int64 for part in walk.operands(node)), "core coordinates are int64")
        case ir.Region():
            _indices(node.memory, node.origin)
            axes, in_order = list(node.axes), sorted(set(node.axes) & set(range(len(node.origin))))
            _require(len(axes) == len(node.shape) and sorted(axes) == in_order, "a region's axes are its memory's")
            may_transpose = isinstance(s, ir.TargetStatement) or (isinstance(s, ir.Matmul) and node in (s.a, s.b))
            _require(axes == in_order or may_transpose, "only a matmul's operands are transposed")


def _local(s: ir.Stmt, *regions: ir.Region) -> None:
    far = (isinstance(region.memory, ir.Tensor) and not in_place(s, region) for region in regions)
    _require(not any(far), "these regions are local")


def _statement(s: ir.Stmt) -> None:
    match s:
        case ir.Assign():
            _require(s.value.dtype is s.var.dtype, "a variable gets a value of its type")
        case ir.Store() | ir.Atomic():
            _indices(s.memory, s.indices)
            _require(s.value.dtype is s.memory.dtype.computed, "a stored value has its memory's type")
        case ir.If() | ir.While() | ir.Check():
            _require(s.condition.dtype is bool_, "a condition is a bool")
        case ir.For():
            _require(s.start.dtype is s.stop.dtype is s.step.dtype is s.var.dtype, "a loop's bounds have one type")
            _require(s.var.dtype.is_integer and ex.constant(s.step) != 0, "a loop counts in integer steps")
        case ir.Map():
            _require(len(set(s.indices)) == len(s.indices) == len(s.shape), "a map has one index for each axis")
        case ir.Matmul():
            _local(s, s.dst, s.a, s.b)
            _require(len(s.a.shape) == len(s.b.shape) == 2 and s.a.shape[1] == s.b.shape[0], "the operands chain")
            _require(s.dst.shape == (s.a.shape[0], s.b.shape[1]), "the result has the product's shape")
            _require(s.dst.memory not in (s.a.memory, s.b.memory), "the result shares no memory with an operand")
        case ir.Reduce() | ir.Scan():
            _local(s, s.dst, s.src)
            _require(s.op in COMBINERS and 0 <= s.axis < len(s.src.shape), "it combines along one of its axes")
            shape = tuple(n for axis, n in enumerate(s.src.shape) if axis != s.axis or isinstance(s, ir.Scan))
            _require(s.dst.shape == shape, "the result has the source's shape, less a reduced axis")
        case ir.Copy() | ir.SharedLoad():
            _require(s.src.shape == s.dst.shape and s.src.dtype is s.dst.dtype, "a copy keeps its shape and type")
            far = [isinstance(end.memory, ir.Tensor) and not in_place(s, end) for end in (s.src, s.dst)]
            _require(not all(far), "at most one end of a copy is in a tensor")
            if isinstance(s, ir.SharedLoad) or s.cores:
                _require(isinstance(s.dst.memory, ir.Slot), "data for other cores lands in a slot")
                _require(far[0] == isinstance(s, ir.SharedLoad), "only a shared load brings a tensor to other cores")
        case ir.Send() | ir.Receive():
            _local(s, s.src if isinstance(s, ir.Send) else s.dst)
        case ir.SemaphoreWait() | ir.Signal():
            _require(s.value.dtype is int64, "semaphores are int64")
