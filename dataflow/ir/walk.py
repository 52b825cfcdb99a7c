"""Visiting and rewriting the IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from functools import cache
from operator import is_
from typing import Any, Literal, TypeAlias, TypeVar, get_args, overload

from corelane.dataflow import ir
from corelane.dataflow.errors import Span
from corelane.dataflow.ir import expressions as ex

T = TypeVar("T")
Mode: TypeAlias = Literal["read", "write", "atomic"]
LARGEST_TREE = 256  # nodes of an expression that may be walked as a tree, although it shares subtrees
Path: TypeAlias = tuple[tuple[ir.Stmt, int], ...]
# Tuples of classes, since these tests are the compiler's hottest, and `A | B` builds a union each time.
_SEQUENCES, _NESTS, _PLACES = (tuple, list), (ir.For, ir.While, ir.Map), (ir.Region, ir.Cores)
_EXPRESSIONS: tuple[Any, ...] = get_args(ir.Expr)
_COMPOSITE = (ir.Op, ir.Where, ir.Cast, ir.Load, ir.SlotNumber, ir.Region, ir.Cores, ir.Statement)


def _child_fields(kind: Any) -> tuple[str, ...]:
    """Those that may hold other nodes. A leaf has none."""
    plain = ("span", "name", "dtype", "shape", "axes", "bitwise", "guarded", "mapping")
    return tuple(f.name for f in fields(kind) if f.name not in plain) if issubclass(kind, _COMPOSITE) else ()


_fields: Callable[[type], tuple[str, ...]] = cache(_child_fields)


def bodies(statement: ir.Stmt) -> tuple[ir.Body, ...]:
    """The bodies directly inside a statement."""
    if isinstance(statement, ir.If):
        return statement.then, statement.otherwise
    return (statement.body,) if isinstance(statement, _NESTS) else ()


def with_bodies(statement: ir.Stmt, change: Callable[[ir.Body], ir.Body]) -> ir.Stmt:
    """The statement with `change` applied to each body directly inside it."""
    if isinstance(statement, ir.If):
        return replace(statement, then=change(statement.then), otherwise=change(statement.otherwise))
    if isinstance(statement, _NESTS):
        return replace(statement, body=change(statement.body))
    return statement


def head(statement: ir.Stmt) -> ir.Stmt:
    """The statement with its bodies emptied."""
    return with_bodies(statement, lambda _: ())


def loop_nest(counts: Iterable[tuple[ir.Var, int | ir.Expr]], body: ir.Body, span: Span) -> ir.Body:
    """The body in a loop from zero for each variable, the first outermost."""
    for var, count in reversed(list(counts)):
        body = (ir.For(var, ex.ZERO, ex.index(count), ex.ONE, body, span=span),)
    return body


def as_loops(statement: ir.Map) -> ir.Body:
    """Ordinary loops that do what a Map does."""
    return loop_nest(zip(statement.indices, statement.shape, strict=True), statement.body, statement.span)


def statements(body: Iterable[ir.Stmt]) -> Iterator[ir.Stmt]:
    """Every statement at any depth, in source order."""
    for statement in body:
        yield statement
        for inner in bodies(statement):
            yield from statements(inner)


def nested(body: Iterable[ir.Stmt], around: Path = ()) -> Iterator[tuple[ir.Stmt, Path]]:
    """Every statement, with those around it and which of their bodies it is in."""
    for statement in body:
        yield statement, around
        for side, inner in enumerate(bodies(statement)):
            yield from nested(inner, (*around, (statement, side)))


def launch_statements(launch: ir.Launch) -> Iterator[ir.Stmt]:
    for program in launch.programs:
        yield from statements(program.body)


@overload
def find(node: object, kind: type[T], *, nested: bool = True) -> list[T]: ...
@overload
def find(node: object, kind: tuple[Any, ...], *, nested: bool = True) -> list[Any]: ...
def find(node: object, kind: Any, *, nested: bool = True) -> list[Any]:
    """The distinct nodes of some classes in a node or a tuple, in order. `nested=False` skips a statement's bodies."""
    found: dict[Any, None] = {}
    seen: set[int] = set()  # expressions share subtrees

    def visit(item: Any) -> None:
        if isinstance(item, kind):
            found[item] = None
        if isinstance(item, _SEQUENCES):
            for part in item:
                if nested or not isinstance(part, ir.Statement):
                    visit(part)
        elif (names := _fields(type(item))) and id(item) not in seen:
            seen.add(id(item))
            for name in names:
                visit(getattr(item, name))

    visit(node)
    return list(found)


def variables(node: object) -> set[ir.Var]:
    return set(find(node, ir.Var))


def tree_size(node: ir.Expr, sizes: Mapping[ir.Var, int] | None = None) -> int:
    """Its nodes when written out, counted to just past LARGEST_TREE. A variable counts as its entry in `sizes`."""
    size, pending = 0, [node]
    while pending and size <= LARGEST_TREE:
        part = pending.pop()
        size += sizes.get(part, 1) if sizes and isinstance(part, ir.Var) else 1
        pending += operands(part)
    return size


def operands(node: ir.Stmt | ir.Expr | ir.Region | ir.Cores) -> list[ir.Expr]:
    """The expressions directly in a node, or in its regions and rectangles of cores."""
    result: list[ir.Expr] = []
    for name in _fields(type(node)):
        value = getattr(node, name)
        for part in value if isinstance(value, tuple) else (value,):
            if isinstance(part, _PLACES):
                result += operands(part)
            elif isinstance(part, _EXPRESSIONS):
                result.append(part)
    return result


def rewrite(node: T, change: Callable[[Any], Any], *, nested: bool = True) -> T:
    """Rebuild a node or a tuple from the leaves up, folding constants. `change` gives a node's replacement, or None.

    It sees expressions, regions, statements, and declarations where they are used. Unchanged nodes keep their identity.
    `nested=False` skips a statement's bodies.
    """
    done: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, tuple):
            parts = tuple(visit(part) for part in item)
            return item if all(map(is_, parts, item)) else parts
        is_skipped = not nested and item is not node and isinstance(item, ir.Statement)
        if item is None or isinstance(item, (str, int)) or is_skipped:
            return item
        if id(item) not in done:
            new = item
            if names := _fields(type(item)):
                if changed := {name: part for name in names if (part := visit(old := getattr(item, name))) is not old}:
                    new = _refolded(replace(item, **changed))
            result = change(new)
            done[id(item)] = new if result is None else result
        return done[id(item)]

    return visit(node)  # type: ignore[no-any-return]


def _refolded(node: object) -> object:
    match node:
        case ir.Op():
            return ex.op(node.name, *node.args)
        case ir.Where():
            return ex.where(node.condition, node.then, node.otherwise)
        case ir.Cast(bitwise=False):
            return ex.cast(node.value, node.dtype)
    return node


def substitute(node: T, values: Mapping[Any, Any]) -> T:
    """Replace variables, core indices and declarations."""
    return rewrite(node, lambda item: values.get(item) if isinstance(item, ir.Var | ir.CoreIndex | ir.Named) else None)


def with_programs(kernel: ir.Kernel, change: Callable[[ir.Launch, ir.Program], ir.Body]) -> ir.Kernel:
    """The kernel with a new body for each program."""
    launches = tuple(
        replace(launch, programs=tuple(replace(program, body=change(launch, program)) for program in launch.programs))
        for launch in kernel.launches
    )
    return replace(kernel, launches=launches)


def defined(statement: ir.Stmt) -> tuple[ir.Var, ...]:
    """The variables that the statement itself gives values to."""
    match statement:
        case ir.Assign(var=var) | ir.For(var=var) | ir.Atomic(old=ir.Var() as var):
            return (var,)
    return statement.indices if isinstance(statement, ir.Map) else ()


def variables_read(statement: ir.Stmt) -> list[ir.Var]:
    """By the statement itself, not counting its bodies."""
    values = operands(statement)
    for var in defined(statement):
        values.remove(var)
    return find(values, ir.Var)


def assigned(body: Iterable[ir.Stmt]) -> list[ir.Var]:
    """The variables that a body gives values to, once for each statement that does."""
    return [var for statement in statements(body) for var in defined(statement)]


def read_unassigned(body: Iterable[ir.Stmt], given: Iterable[ir.Var] = ()) -> list[ir.Var]:
    """The variables, besides those `given`, that some path through a body reads before it assigns them."""
    early: dict[ir.Var, None] = {}

    def visit(inner: Iterable[ir.Stmt], outer: set[ir.Var]) -> set[ir.Var]:
        known = set(outer)
        for statement in inner:
            own = defined(statement)
            early.update(dict.fromkeys(var for var in variables_read(statement) if var not in known))
            if isinstance(statement, ir.If):
                known = visit(statement.then, known) & visit(statement.otherwise, known)
            elif bodies(statement):
                visit(bodies(statement)[0], {*known, *own})
            else:
                known.update(own)
        return known

    visit(body, set(given))
    return list(early)


def escapes(body: Iterable[ir.Stmt]) -> bool:
    """Whether a Break or Continue leaves these statements."""
    return any(
        isinstance(s, ir.Break | ir.Continue) or (isinstance(s, ir.If) and escapes(s.then + s.otherwise)) for s in body
    )


@overload
def storage(memory: ir.Local) -> ir.Buffer | ir.Ring: ...
@overload
def storage(memory: ir.Memory) -> ir.Tensor | ir.Buffer | ir.Ring: ...
def storage(memory: ir.Memory) -> ir.Tensor | ir.Buffer | ir.Ring:
    """What holds a memory's elements: for a slot, its ring."""
    return memory.ring if isinstance(memory, ir.Slot) else memory


def ring_of(statement: ir.Reserve | ir.Wait | ir.Rebind | ir.Push | ir.Pop) -> ir.Ring:
    return statement.ring if isinstance(statement, ir.Push | ir.Pop) else statement.slot.ring


def regions(s: ir.Stmt) -> list[tuple[ir.Region, Mode]]:
    """The regions that a statement reads, and then those that it writes."""
    match s:
        case ir.Matmul():
            sources = [s.a, s.b] + [s.dst] * s.accumulate
        case ir.Reduce():
            sources = [s.src] + [s.dst] * s.accumulate
        case ir.Scan() | ir.Copy() | ir.SharedLoad():
            sources = [s.src]
        case ir.Send():
            return [(s.src, "read")]
        case ir.Receive():
            sources = []
        case ir.Print():
            return [(part, "read") for part in s.parts if isinstance(part, ir.Region)]
        case ir.TargetStatement():
            return s.touched()
        case _:
            return []
    return [*((source, "read") for source in sources), (s.dst, "write")]


def writes(statement: ir.Stmt) -> list[ir.Memory]:
    """What the statement itself writes, not counting its bodies. For a remote Copy, that is on other cores."""
    if isinstance(statement, ir.Store | ir.Atomic):
        return [statement.memory]
    return [region.memory for region, mode in regions(statement) if mode == "write"]


def reads(statement: ir.Stmt) -> list[ir.Memory]:
    """What the statement itself reads, not counting its bodies."""
    result = [load.memory for load in find(statement, ir.Load, nested=False)]
    result += [region.memory for region, mode in regions(statement) if mode == "read"]
    return [*result, statement.memory] if isinstance(statement, ir.Atomic) else result


def written_tensors(*launches: ir.Launch) -> set[ir.Tensor]:
    targets = (memory for launch in launches for s in launch_statements(launch) for memory in writes(s))
    return {memory for memory in targets if isinstance(memory, ir.Tensor)}


def communicates(statement: ir.Stmt) -> bool:
    """Whether a statement signals or writes to other cores. A shared load does not have to."""
    remote = isinstance(statement, ir.Copy | ir.Signal) and statement.cores is not None
    return remote or isinstance(statement, ir.Send | ir.Receive)


def _own_element(statement: ir.Map) -> tuple[ir.Expr, ...]:
    return tuple(
        ex.ZERO if size == 1 else index for index, size in zip(statement.indices, statement.shape, strict=True)
    )


def defining_store(statement: ir.Stmt) -> ir.Store | None:
    """The final Store of a Map that does nothing but give every element of one block a value."""
    if not isinstance(statement, ir.Map) or not statement.body or not isinstance(store := statement.body[-1], ir.Store):
        return None
    whole = store.memory.shape == statement.shape and store.indices in (statement.indices, _own_element(statement))
    plain = not store.memory.dtype.is_packed  # or the elements would not get the value that is stored
    return store if whole and plain and all(isinstance(s, ir.Assign) for s in statement.body[:-1]) else None
