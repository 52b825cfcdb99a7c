"""Scalar statements and control flow, which programs and the bodies of maps share."""

from __future__ import annotations

import math
from collections.abc import Hashable

from corelane.codegen.host.core import Core
from corelane.codegen.host.layout import LaunchLayout
from corelane.codegen.host.records import FAULT_VALUES, WORKER
from corelane.codegen.llvm.builder import Value, literal, memory_type, register_type
from corelane.dataflow import ir
from corelane.dataflow.analysis.dependence import constant_iterations
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import bool_
from corelane.dataflow.passes.packed_products import PlaneProduct


def cost(body: ir.Body) -> int:
    """Roughly how many instructions one pass through a body takes, counting each loop in it once."""
    total = 0
    for statement in body:
        inner = sum(map(cost, walk.bodies(statement)))
        match statement:
            case ir.Map():
                total += math.prod(statement.shape) * inner // 4
            case ir.Matmul():
                total += math.prod(statement.dst.shape) * statement.a.shape[1] // 16
            case PlaneProduct():
                total += math.prod(statement.sums.shape) * statement.x.shape[1] // 8
            case ir.Reduce() | ir.Scan() | ir.Copy() | ir.Send() | ir.SharedLoad():
                total += statement.src.nbytes // 16
            case ir.For() if not _is_open_ended(statement):
                total += inner * _iterations(statement)
        total += 1 + inner
    return total


def _iterations(loop: ir.For) -> int:
    values = constant_iterations(loop)
    return 1 << 62 if values is None else abs((values.stop - values.start) // values.step)


def _is_open_ended(loop: ir.For) -> bool:
    """Whether a loop may run long enough that it has to look out for Ctrl-C itself."""
    return _iterations(loop) > 1024 or not all(isinstance(s, ir.Assign | ir.Store | ir.Check) for s in loop.body)


class Statements(Core):
    def __init__(self, layout: LaunchLayout, name: str) -> None:
        super().__init__(layout, name)
        self._loops: list[tuple[str, str]] = []  # where `continue` and `break` go

    def cell(self, key: Hashable, type: str) -> Value:
        """The address of a variable."""
        return self.word(key)

    def body(self, body: ir.Body) -> None:
        for statement in body:
            self.statement(statement)

    def statement(self, s: ir.Stmt) -> None:
        f = self.f
        match s:
            case ir.Assign():
                self.assign(s.var, self.value(s.value))
            case ir.Store():
                self.store(s)
            case ir.Atomic():
                self._atomic(s)
            case ir.If():
                for taken in f.branches(self.value(s.condition)):
                    self.body(s.then if taken else s.otherwise)
            case ir.For() | ir.While():
                self._loop(s)
            case ir.Continue() | ir.Break():
                f.jump(self._loops[-1][isinstance(s, ir.Break)])
            case ir.Check():
                with f.when(f.binary("xor", self.value(s.condition), -1)):
                    self.fault(s, [self.value(value) for value in s.values[:FAULT_VALUES]])
            case _:
                raise AssertionError(f"{type(s).__name__} is not a scalar statement")

    def assign(self, var: ir.Var, value: Value) -> None:
        self.f.store(value, self.cell(var, value.type))

    def store(self, s: ir.Store) -> None:
        indices, value = [self.value(index) for index in s.indices], self.value(s.value)
        with self.f.when(self.inside(s.memory, indices) if s.guarded else literal("i1", 1)):
            self.write(value, self.address(self.place(s.memory), indices), s.memory.dtype)

    def _atomic(self, s: ir.Atomic) -> None:
        f, dtype = self.f, s.memory.dtype
        indices, value = [self.value(index) for index in s.indices], self.value(s.value)
        old = f.variable(register_type(dtype), literal(register_type(dtype), 0))
        with f.when(self.inside(s.memory, indices)):
            pointer, bits, retry = self.address(self.place(s.memory), indices), f"i{dtype.bits}", f.fresh("retry")
            f.place(retry)
            seen = f.op(bits, f"load atomic {bits}, {pointer} monotonic, align {dtype.itemsize}")
            before = f.compare("ne", seen, 0) if dtype is bool_ else f.convert("bitcast", seen, memory_type(dtype))
            after = value
            if s.op != "exchange":
                operands = [self.cast(x, dtype, dtype.widened) for x in (before, value)]
                after = self.cast(self.operation(s.op, dtype.widened, operands), dtype.widened, dtype)
            after = f.convert("zext" if dtype is bool_ else "bitcast", after, bits)
            swap = f.op(f"{{{bits}, i1}}", f"cmpxchg {pointer}, {seen}, {after} monotonic monotonic")
            f.jump_unless(f.op("i1", f"extractvalue {swap}, 1"), retry)
            f.store(before, old)
        if s.old:
            self.assign(s.old, f.load(register_type(dtype), old))

    def _loop(self, s: ir.For | ir.While) -> None:
        f = self.f
        head, onward, end = f.fresh("head"), f.fresh("next"), f.fresh("end")
        if isinstance(s, ir.For):
            for part, bound in (("index", s.start), ("stop", s.stop), ("step", s.step)):
                f.store(self.value(bound), self.cell((s, part), "i64"))
        f.place(head)
        if isinstance(s, ir.For):
            index, falls = self._loop_part(s, "index"), (ex.constant(s.step) or 1) < 0
            f.jump_unless(f.compare("sgt" if falls else "slt", index, self._loop_part(s, "stop")), end)
            self.assign(s.var, index)
        else:
            f.jump_unless(self.value(s.condition), end)
        self._loops.append((onward, end))
        self.body(s.body)
        self._loops.pop()
        f.place(onward)
        if isinstance(s, ir.For):
            index, step = self._loop_part(s, "index"), self._loop_part(s, "step")
            following = f.add(index, step) if s.step == ex.ONE else f.intrinsic("sadd.sat", index, step)
            f.store(following, self.cell((s, "index"), "i64"))
        if isinstance(s, ir.While) or _is_open_ended(s):
            self.spend(min(cost(s.body) + 1, 1 << 30), s)
        f.jump(head)
        f.place(end)

    def _loop_part(self, loop: ir.For, part: str) -> Value:
        bound = {"stop": loop.stop, "step": loop.step}.get(part)
        if isinstance(bound, ir.Const):
            return self.constant(bound)
        return self.f.load("i64", self.cell((loop, part), "i64"))

    def spend(self, fuel: int, loop: ir.For | ir.While) -> None:
        """Count work, and now and then ask whether to stop."""
        f = self.f
        WORKER.bump(f, self.worker, "fuel", -fuel)
        with f.when(f.compare("slt", WORKER.get(f, self.worker, "fuel"), 0)):
            with f.when(f.call("i1", "corelane_poll", self.worker)):
                f.terminate("ret i1 1")
            self.refuelled(loop)

    def refuelled(self, loop: ir.For | ir.While) -> None:
        """A chance to let others run."""
