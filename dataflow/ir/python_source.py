"""A kernel's IR as a Python module in the explicit language, for people to read, run and edit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import assert_never

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import groups, walk
from corelane.dataflow.ir.dtypes import float32, float64, int64
from corelane.dataflow.ir.python_expressions import Expressions, PythonNames, dtype_name, listed, literal
from corelane.dataflow.ir.sharding import HERE

_EXAMPLE_SIZE = 256  # for the sizes that are known only at launch


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines] or ["    pass"]


def _keywords(**values: object) -> str:
    return "".join(f", {name}={value}" for name, value in values.items() if value)


def _space(memory: ir.Buffer | ir.Ring) -> str:
    return _keywords(space=memory.space and f'"{memory.space}"')


class _Program:
    def __init__(self, program: ir.Program, grid: tuple[int, int], outer: PythonNames) -> None:
        self.program, self.grid, self.scope = program, grid, PythonNames(outer)
        self.given = [thing for thing in outer.names if isinstance(thing, ir.Var)]
        assignments = [s for s in walk.statements(program.body) if isinstance(s, ir.Assign)]
        self.show = Expressions(self.scope, (s.var for s in assignments if isinstance(s.value, ir.Const)))

    def lines(self) -> list[str]:
        body, name = self.program.body, self.scope.__getitem__
        buffers = walk.find(body, ir.Buffer)
        head = [f"{name(b)} = cl.empty({listed(b.shape)}, {dtype_name(b.dtype)}{_space(b)})" for b in buffers]
        head += [f"{name(transfer)} = cl.Transfers()" for transfer in walk.find(body, ir.Transfer)]
        for load in walk.find(body, ir.SharedLoad):
            named = self._group(load.group).startswith('"')
            sender = load.sender if load.sender != self._diagonal(self._group(load.group)) else None
            for cores, wish in ((None if named else load.group, "group"), (sender, "sender")):
                if cores and cores not in self.scope.names and not walk.find(cores, ir.Var):
                    head.append(f"{self.scope.declare(cores, wish)} = {self.show.cores(cores)}")
        zeros = [ir.Assign(var, ex.const(0, var.dtype)) for var in walk.read_unassigned(body, self.given)]
        return [*head, *self.body([*zeros, *body])]

    def body(self, body: Sequence[ir.Stmt]) -> Iterator[str]:
        rest = list(body)
        while rest:
            managers, inner, after = [], rest, None
            while (split := _held(inner)) and (after is None or not split[1]):
                managers.append(inner[0])
                inner, after = split[0], split[1] if after is None else after
            if after is None:
                yield from self.statement(rest.pop(0))
                continue
            held = [s for s in managers if isinstance(s, ir.Reserve | ir.Wait)]
            if inner:
                yield f"with {', '.join(f'{self._acquire(s)} as {self.scope[s.slot]}' for s in held)}:"
                yield from _indented(self.body(inner))
            else:
                yield from (f"{self._acquire(s)}.{'pop' if isinstance(s, ir.Wait) else 'push'}()" for s in held)
            rest = after

    def _acquire(self, s: ir.Reserve | ir.Wait) -> str:
        return f"{self.scope[s.slot.ring]}.{type(s).__name__.lower()}()"

    def statement(self, s: ir.Stmt) -> Iterator[str]:
        show = self.show
        match s:
            case ir.If():
                yield f"if {show(s.condition)}:"
                yield from _indented(self.body(s.then))
                if len(s.otherwise) == 1 and isinstance(s.otherwise[0], ir.If):
                    first, *others = self.statement(s.otherwise[0])
                    yield from (f"el{first}", *others)
                elif s.otherwise:
                    yield from ("else:", *_indented(self.body(s.otherwise)))
            case ir.For():
                bounds = [s.start, s.stop, s.step]
                if s.step == ex.ONE:
                    bounds = [s.stop] if s.start == ex.ZERO else [s.start, s.stop]
                shown = ", ".join(map(show, bounds))
                with self.scope.loop([s.var]) as name:
                    yield from (f"for {name} in range({shown}):", *_indented(self.body(s.body)))
            case ir.While():
                yield from (f"while {show(s.condition)}:", *_indented(self.body(s.body)))
            case ir.Map() if not s.indices:
                yield from self.body(s.body)
            case ir.Map() if line := self._on_blocks(s):
                yield line
            case ir.Map():
                with self.scope.loop(s.indices) as names:
                    yield f"for {names} in cl.parallel({', '.join(map(str, s.shape))}):"
                    yield from _indented(self.body(s.body))
            case ir.Store(guarded=True) if not isinstance(s.memory, ir.Tensor):
                plain = ir.Store(s.memory, s.indices, s.value)
                yield from self.statement(ir.If(ex.inside(s.indices, s.memory.shape), (plain,)))
            case _:
                yield self._line(s)

    def _on_blocks(self, s: ir.Map) -> str | None:
        """A Map as arithmetic on whole blocks, if it fills one and uses its indices for nothing else."""
        store = walk.defining_store(s)
        if store is None or len(s.body) > 1 or isinstance(store.memory, ir.Tensor):
            return None
        blocks = {}
        for load in walk.find(store.value, ir.Load):
            reads_others = load.memory is store.memory and load.indices != store.indices
            if isinstance(load.memory, ir.Tensor) or load.pad or reads_others:
                return None
            for start in range(len(s.shape)) if load.indices else ():
                stop = start + len(load.indices)
                if load.indices == store.indices[start:stop] and load.memory.shape == s.shape[start:stop]:
                    spread = ", ".join([":"] * len(load.indices) + ["None"] * (len(s.shape) - stop))
                    blocks[load] = self.scope[load.memory] + (f"[{spread}]" if stop < len(s.shape) else "")
        rest = walk.rewrite(store.value, lambda x: ir.Var("", x.dtype) if type(x) is ir.Load and x in blocks else None)
        if not walk.variables(rest).isdisjoint(s.indices):
            return None
        self.show.blocks = blocks
        value, self.show.blocks = self.show(store.value), {}
        return f"{self.scope[store.memory]}.store({value})"

    def _line(self, s: ir.Stmt) -> str:
        show, name = self.show, self.scope.__getitem__
        match s:
            case ir.Assign():
                value = show.typed(s.value)
                return f"{name(s.var)} = {value}"
            case ir.Store() | ir.Atomic() if any((ex.constant(at) or 0) < 0 for at in s.indices):
                return f"pass  # a write before the start of {name(s.memory)}"
            case ir.Store():
                return f"{show.element(s.memory, s.indices)} = {show(s.value)}"
            case ir.Atomic():
                call = f'cl.atomic("{s.op}", {name(s.memory)}, {listed(map(show, s.indices))}, {show(s.value)})'
                return f"{name(s.old)} = {call}" if s.old else call
            case ir.Break() | ir.Continue():
                return type(s).__name__.lower()
            case ir.Check():
                text = s.message.replace("{{", "{{{{").replace("}}", "}}}}")
                return f"assert {show(s.condition)}, f{text.format(*(f'{{{show(value)}}}' for value in s.values))!r}"
            case ir.Print():
                parts = (
                    repr(p) if isinstance(p, str) else show.local(p) if isinstance(p, ir.Region) else show.typed(p)
                    for p in s.parts
                )
                return f'print({"".join(f"{part}, " for part in parts)}sep="", end="")'
            case ir.Matmul() | ir.Reduce() | ir.Scan():
                return self._arithmetic(s)
            case ir.Reserve() | ir.Wait():
                return f"{name(s.slot)} = {self._acquire(s)}"
            case ir.Push() | ir.Pop():
                return f"{name(s.ring)}.{type(s).__name__.lower()}()"
            case ir.Copy() | ir.Send() | ir.Receive():
                call = self._transfer(s)
                return f"{name(s.transfer)}.add({call})" if s.transfer else f"{call}.wait()"
            case ir.Await():
                return f"{name(s.transfer)}.wait()"
            case ir.SemaphoreWait():
                return f"{name(s.semaphore)}.{'wait' if s.test == 'eq' else 'wait_at_least'}({show(s.value)})"
            case ir.Signal():
                to = _keywords(to=s.cores and show.cores(s.cores))
                return f"{name(s.semaphore)}.{'set' if s.op == 'set' else 'increment'}({show(s.value)}{to})"
            case ir.SharedLoad():
                group = self._group(s.group)
                sender = self._cores(s.sender) if s.sender and s.sender != self._diagonal(group) else None
                rest = _keywords(across=group, pad=_pad(s), sender=sender)
                return f"cl.shared_load({show.end(s.src)}, {show.end(s.dst)}{rest})"
            case ir.Rebind() | ir.If() | ir.For() | ir.While() | ir.Map() | ir.TargetStatement():
                raise CompileError(f"the explicit language has no spelling for this {type(s).__name__}", s.span)
            case _:
                assert_never(s)

    def _arithmetic(self, s: ir.Matmul | ir.Reduce | ir.Scan) -> str:
        local, out = self.show.local, self.show.local(s.dst)
        if isinstance(s, ir.Reduce):
            return f'cl.reduce("{s.op}", {local(s.src)}, {s.axis}{_keywords(out=out, accumulate=s.accumulate)})'
        if isinstance(s, ir.Scan):
            return f'cl.scan("{s.op}", {local(s.src)}, {s.axis}{_keywords(out=out, reverse=s.reverse)})'
        usual = s.dst.dtype is float32 and all(x.dtype.is_float and x.dtype is not float64 for x in (s.a, s.b))
        if usual and out.isidentifier() and not s.tf32:
            product = f"{local(s.a)} @ {local(s.b)}"
            return f"{out} += {product}" if s.accumulate else f"{out}.store({product})"
        return f"cl.matmul({local(s.a)}, {local(s.b)}{_keywords(out=out, accumulate=s.accumulate, tf32=s.tf32)})"

    def _transfer(self, s: ir.Copy | ir.Send | ir.Receive) -> str:
        show = self.show
        if isinstance(s, ir.Send):
            return f"{self.scope[s.pipe]}.send({show.end(s.src)}, to={show.cores(s.cores)})"
        if isinstance(s, ir.Receive):
            return f"{self.scope[s.pipe]}.receive({show.end(s.dst)}, sender={show.cores(s.sender)})"
        rest = _keywords(pad=_pad(s), to=s.cores and show.cores(s.cores))
        return f"cl.copy({show.end(s.src)}, {show.end(s.dst)}{rest})"

    def _group(self, group: ir.Cores) -> str:
        for word, spans in groups.SPANS.items():
            if group == groups.group_of(HERE, spans, self.grid):
                return f'"{word}"'
        return self._cores(group)

    def _cores(self, cores: ir.Cores) -> str:
        return self.scope.names.get(cores) or self.show.cores(cores)

    def _diagonal(self, group: str) -> ir.Cores | None:
        """The sender that the language gives a row or a column."""
        return groups.default_sender(group.strip('"'), self.grid) if group.startswith('"') else None


def _pad(s: ir.Copy | ir.SharedLoad) -> str | None:
    return literal(s.pad) if s.pad and literal(s.pad) != literal(ex.const(0, s.pad.dtype)) else None


def _held(body: list[ir.Stmt]) -> tuple[list[ir.Stmt], list[ir.Stmt]] | None:
    """If the first statement takes a slot that a `with` could hold: what runs while it does, and what comes after."""
    if not body or not isinstance(first := body[0], ir.Reserve | ir.Wait):
        return None
    ring, release = first.slot.ring, ir.Push if isinstance(first, ir.Reserve) else ir.Pop
    for end, s in enumerate(body[1:], 1):
        if isinstance(s, ir.Push | ir.Pop) and isinstance(s, release) and s.ring is ring:
            last = end
            inner = {x.slot.ring for x in body[1:end] if isinstance(x, ir.Wait)} if isinstance(s, ir.Pop) else set()
            while last + 1 < len(body) and isinstance(after := body[last + 1], ir.Pop) and after.ring in inner:
                last += 1  # the order of neighbouring pops means nothing
            return body[1:end] + body[end + 1 : last + 1], body[last + 1 :]
        steps = (x for x in walk.statements([s]) if isinstance(x, ir.Reserve | ir.Wait | ir.Push | ir.Pop))
        if walk.escapes([s]) or ring in map(walk.ring_of, steps):
            break
    return None


def _launch(launch: ir.Launch, scope: PythonNames) -> Iterator[str]:
    for ring in launch.rings:
        kind = f"{listed(ring.shape)}, {dtype_name(ring.dtype)}, depth={ring.depth}{_space(ring)}"
        yield f"{scope.declare(ring, ring.name, keep_suffix=True)} = cl.CircularBuffer({kind})"
    yield from (f"{scope[semaphore]} = cl.Semaphore({semaphore.initial})" for semaphore in launch.semaphores)
    yield from (f"{scope[pipe]} = cl.Pipe()" for pipe in launch.pipes)
    for program in launch.programs:
        yield from ("", f"@cl.{program.role}", f"def {scope[program]}():")
        yield from _indented(_Program(program, launch.grid, scope).lines())


def _annotation(tensor: ir.Tensor, scope: PythonNames) -> str:
    sizes = (f'"{scope[size]}"' if isinstance(size, ir.Var) else ex.constant(size) for size in tensor.shape)
    flags = _keywords(overlapping=tensor.overlapping)  # a placed tensor is printed as its stacked shards
    return f"cl.Tensor({listed(sizes)}, {dtype_name(tensor.dtype)}{flags})"


def python_source(kernel: ir.Kernel, about: str = "") -> str:
    """A module that defines the kernel, and launches it once on zeros if it is run as a script.

    The kernel takes the tensors, and then those scalars that are neither sizes nor unused strides.
    """
    scope = PythonNames()
    bodies = tuple(program.body for launch in kernel.launches for program in launch.programs)
    used = walk.variables(bodies)
    things: list[ir.Tensor | ir.Var] = [*kernel.tensors, *kernel.scalars]
    for thing in things:
        scope.declare(thing, thing.name, keep_suffix=True)
    name = scope.declare(kernel, kernel.name, keep_suffix=True)
    sizes = {size: f"{scope[t]}.shape[{axis}]" for t in reversed(kernel.tensors) for axis, size in enumerate(t.shape)}
    strides = {stride for tensor in kernel.tensors for stride in tensor.strides} - used
    passed = [var for var in kernel.scalars if var not in sizes and var not in strides]
    parameters = [f"{scope[tensor]}: {_annotation(tensor, scope)}," for tensor in kernel.tensors]
    parameters += [f"{scope[var]}: {dtype_name(var.dtype)}," for var in passed]

    body = [
        f"{scope[var]} = {sizes[var] if var.dtype is int64 else f'cl.cast({sizes[var]}, {dtype_name(var.dtype)})'}"
        for var in kernel.scalars
        if var in sizes and var in used
    ]
    if walk.find(bodies, ir.CoreIndex):
        body.append(f"{scope[ir.CoreIndex(0)]}, {scope[ir.CoreIndex(1)]} = cl.core()")
    for number, launch in enumerate(kernel.launches):
        body += ["", f"cl.next_launch({launch.grid})"] if number else []
        body += _launch(launch, scope)

    examples = []
    for tensor in kernel.tensors:
        shape = listed(_EXAMPLE_SIZE if isinstance(size, ir.Var) else ex.constant(size) for size in tensor.shape)
        name_of_type = dtype_name(tensor.dtype)
        packed, plain = f"cl.Packed(np.zeros({shape}), {name_of_type}),", f"np.zeros({shape}, {name_of_type}.numpy),"
        examples.append(packed if tensor.dtype.is_packed else plain)
    definition_lines = [f"@cl.kernel(grid={kernel.launches[0].grid})", f"def {name}("]
    definition_lines += [*(_indented(parameters) if parameters else ()), "):", *_indented(body)]
    arguments = [*examples, *["1,"] * len(passed)]
    launching = [f"{name}(", *(_indented(arguments) if arguments else ()), ")"]
    uses_math = any("math.inf" in line or "math.nan" in line for line in body)
    lines = [
        *(f"# {line}".rstrip() for line in about.splitlines()),
        *(["", "import math"] if uses_math else []),
        *("", "import numpy as np", "", "import corelane as cl", "", ""),
        *definition_lines,
        *("", "", 'if __name__ == "__main__":  # one launch, for `corelane check` and `corelane view`'),
        *_indented(launching),
    ]
    return "\n".join(lines).lstrip() + "\n"
