"""Communication generation: the transfers that bring each tile from its owners to its users, and back.

isl decides whether a tile always lies in the core's own shard, or in one shard of its row or column. The first is a
plain copy, and the second a broadcast, which makes a matmul SUMMA. Any other tile is put together from pieces.
An owner has to serve tiles that it does not use itself, so all cores go through the loops around a transfer in step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import groupby
from typing import TypeVar

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError, Span
from corelane.dataflow.ir import affine, groups, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.ports import Channel
from corelane.dataflow.ir.sharding import Shard, Sharding
from corelane.polyhedral.model.accesses import BlockProgram, Guard, NestAccess, NestLoop
from corelane.polyhedral.model.constraints import System, instance
from corelane.polyhedral.model.relations import Solver
from corelane.polyhedral.staging.boxes import elementwise

T = TypeVar("T")
Place = Sequence[ir.Expr]  # a core's row and column
Conditions = tuple[ir.Expr, ...]


def _when(condition: ir.Expr, body: Sequence[ir.Stmt], span: Span) -> ir.Body:
    return tuple(body) if condition == ex.TRUE or not body else (ir.If(condition, tuple(body), span=span),)


class Exchanges:
    """`block` is one core's whole program, and its two indices are the core's row and column.

    `distributed` says whether cores in different rows, and in different columns, run different blocks.
    """

    def __init__(
        self,
        block: BlockProgram,
        shards: dict[ir.Tensor, Shard],
        grid: tuple[int, int],
        distributed: tuple[bool, bool],
        solver: Solver,
        names: Names,
    ) -> None:
        self.block, self.shards, self.grid = block, shards, grid
        self.differing = [n for n in (0, 1) if distributed[n]]
        self.solver, self.names, self.here = solver, names, block.launch.blocks
        self.account: list[str] = []
        self.remote = {access.statement: access for access in block.accesses if not self._is_local(access)}
        for access in self.remote.values():
            if not access.is_copy or not block.is_static(access):
                why = "data decides where or whether it happens" if access.is_copy else "it is not a whole tile"
                raise CompileError(
                    f"this may touch another core's shard of `{access.tensor.name}`, but cannot be a transfer: {why}",
                    access.statement.span,
                    "Move tiles with T.copy at places that indices decide, or replicate a tensor that is only read.",
                )

    # Questions for isl.

    def _never(self, access: NestAccess, fault: Callable[[Sequence[ir.Expr]], ir.Expr]) -> bool:
        """Whether no element of any of the access's tiles has the fault."""
        offsets = [ir.Var(f"<offset {axis}>") for axis in range(len(access.origin))]
        condition = fault([ex.add(*pair) for pair in zip(access.origin, offsets, strict=True)])
        if isinstance(condition, ir.Const):
            return not condition.value
        system, at = System(), instance(self.block, access.nest)
        at = replace(at, own=(*at.own, *offsets))
        system.within([*self.here, *offsets], [*self.block.extents, *map(ex.index, access.extents)], at)
        system.reaches(access.nest, at)
        system.require(system.truth(condition, at))
        return self.solver.is_empty(system.solutions())

    def _lies_on(self, access: NestAccess, holder: Place, mesh_axes: Sequence[int] = (0, 1)) -> bool:
        """Whether a copy from or to one core's shard does all that the access does."""
        sharding = self.shards[access.tensor].sharding

        def fault(element: Sequence[ir.Expr]) -> ir.Expr:
            cases: list[ir.Expr] = [ex.FALSE]
            for n in filter(sharding.splits, mesh_axes):
                axis = sharding.axes[n] or 0
                inside = ex.all_of(ex.le(0, element[axis]), ex.lt(element[axis], sharding.shape[axis]))
                cases.append(ex.all_of(inside, ex.op("ne", sharding.owner(element, n), holder[n])))
                if access.mode == "read" and not sharding.is_even(axis):  # padding is not the tensor's pad value
                    end = ex.add(sharding.bounds(axis, holder)[0], sharding.local_shape[axis])
                    cases.append(ex.all_of(ex.le(sharding.shape[axis], element[axis]), ex.lt(element[axis], end)))
            return reduce(lambda a, b: ex.op("or", a, b), cases)

        return self._never(access, fault)

    def _is_local(self, access: NestAccess) -> bool:
        sharding = self.shards[access.tensor].sharding
        if access.mode == "read":
            return self._lies_on(access, self.here)
        # Cores that run the same blocks each write their own part. Otherwise a replica needs the others' results too.
        own_part = all(map(sharding.splits, self.differing))
        whole_result = access.mode == "write" or self._lies_on(access, self.here)
        return whole_result and own_part and self._lies_on(access, self.here, self.differing)

    # Control flow.

    def body(self) -> ir.Body:
        return self._in_step(self.block.launch.body, 0, ())

    def _first_remote(self, body: Sequence[ir.Stmt]) -> NestAccess | None:
        return next((self.remote[s] for s in walk.statements(body) if s in self.remote), None)

    def _differs(self, node: object) -> bool:
        return not walk.variables(node).isdisjoint(self.here)

    def _in_step(self, body: ir.Body, depth: int, active: Conditions) -> ir.Body:
        """All cores run the result. Only those for which `active` holds do the body's own work."""
        result: list[ir.Stmt] = []
        for transfers, run in groupby(body, lambda s: self._first_remote([s]) is not None):
            if not transfers:
                own = self._localized(tuple(run))
                result += _when(ex.all_of(*active), own, own[0].span)
                continue
            for s in run:
                if isinstance(s, ir.If):
                    result += self._branch(s, depth, active)
                elif isinstance(s, ir.For):
                    result += self._loop(s, depth, active)
                else:
                    assert isinstance(s, ir.Copy)
                    access = self.remote[s]
                    result += self._load(s, access, active, body) if access.mode == "read" else self._store(s, active)
        return tuple(result)

    def _branch(self, s: ir.If, depth: int, active: Conditions) -> ir.Body:
        access = self._first_remote([s])
        guard = access and access.nest[depth]
        assert isinstance(guard, Guard)
        condition = guard.condition if self._first_remote(s.then) else ex.op("not", guard.condition)
        if not self._differs(condition):
            sides = (self._in_step(side, depth + 1, active) for side in walk.bodies(s))
            return (ir.If(condition, *sides, span=s.span),)
        then = self._in_step(s.then, depth + 1, (*active, condition))
        return (*then, *self._in_step(s.otherwise, depth + 1, (*active, ex.op("not", condition))))

    def _loop(self, s: ir.For, depth: int, active: Conditions) -> ir.Body:
        access = self._first_remote([s])
        loop = access and access.nest[depth]
        assert isinstance(loop, NestLoop)
        start, stop, hull = loop.start, loop.stop, list[ir.Stmt]()
        if self._differs((start, stop, loop.step)):
            if (ex.constant(loop.step) or 0) < 1:
                raise CompileError("a loop that fetches tiles and differs between cores must count up", s.span)
            active += (ex.lt(s.var, stop),)
            if self._differs(start):
                active += (ex.le(start, s.var), ex.eq(ex.mod(ex.sub(s.var, start), loop.step), 0))
                loop = replace(loop, step=ex.ONE)
            start, stop = self._extreme("min", start, hull, s.span), self._extreme("max", stop, hull, s.span)
        body = self._in_step(s.body, depth + 1, active)
        return (*hull, replace(s, start=start, stop=stop, step=loop.step, body=body))

    def _extreme(self, op: str, value: ir.Expr, statements: list[ir.Stmt], span: Span) -> ir.Expr:
        """The least or greatest that a value is on any core, once these statements have run."""
        if not self._differs(value):
            return value
        found = ir.Var(self.names.fresh(f"{op}_iteration"))

        def compare(core: Place) -> ir.Body:
            return (ir.Assign(found, ex.op(op, found, self._on(core, value)), span=span),)

        statements.append(ir.Assign(found, value, span=span))
        statements += self._over([n for n in (0, 1) if self.here[n] in walk.variables(value)], compare, span)
        return found

    def _on(self, core: Place, node: T) -> T:
        """What an expression is on another core."""
        return walk.substitute(node, dict(zip(self.here, core, strict=True)))

    def _over(self, mesh_axes: Sequence[int], body: Callable[[Place], ir.Body], span: Span) -> ir.Body:
        """Loop over the cores that differ from this one along these axes of the grid."""
        core = [ir.Var(self.names.fresh("peer")) if n in mesh_axes else self.here[n] for n in (0, 1)]
        return walk.loop_nest([(core[n], self.grid[n]) for n in mesh_axes], body(core), span)

    # Transfers.

    def _in_shard(self, tensor: ir.Tensor, origin: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
        axes = ((at, self.shards[tensor].sharding.bounds(axis, self.here)[0]) for axis, at in enumerate(origin))
        return tuple(at if start == ex.ZERO else affine.collected(ex.sub(at, start)) for at, start in axes)

    def _localized(self, node: T) -> T:
        def change(item: object) -> object:
            if isinstance(item, ir.Region) and isinstance(tensor := item.memory, ir.Tensor):
                return replace(item, memory=self.shards[tensor], origin=self._in_shard(tensor, item.origin))
            if isinstance(item, ir.Load | ir.Store | ir.Atomic) and isinstance(tensor := item.memory, ir.Tensor):
                return replace(item, memory=self.shards[tensor], indices=self._in_shard(tensor, item.indices))
            return None

        return walk.rewrite(node, change)

    def _buffer(self, like: ir.Region, role: str, span: Span) -> ir.Region:
        buffer = ir.Buffer(self.names.fresh(f"{like.memory.name}_{role}"), like.dtype, like.shape, span=span)
        return ex.whole(buffer)

    def _channel(self, tile: ir.Region, span: Span) -> Channel:
        return Channel(tile.memory.name, tile.dtype, tile.shape, self.names, span)

    def _load(self, copy: ir.Copy, access: NestAccess, active: Conditions, siblings: ir.Body) -> ir.Body:
        sharding, tile, span = self.shards[access.tensor].sharding, replace(copy.src, origin=access.origin), copy.span
        spans = [sharding.splits(n) and self.here[n] not in walk.variables(tile.origin) for n in (0, 1)]
        holder = [
            ex.minimum(ex.maximum(sharding.owner(tile.origin, n), 0), self.grid[n] - 1) if spans[n] else self.here[n]
            for n in (0, 1)
        ]
        if not self._lies_on(access, holder):
            self.account.append(f"{span}: tiles of `{access.tensor.name}` are put together from their owners' pieces.")
            return self._assembled(copy, tile, spans, active)
        group = next(name for name, known in groups.SPANS.items() if list(known) == spans).replace("all", "mesh")
        self.account.append(f"{span}: the owner of each tile of `{access.tensor.name}` broadcasts it to its {group}.")
        channel, outgoing = self._channel(tile, span), self._buffer(tile, "outgoing", span)
        serve = [
            ir.Copy(self._localized(tile), outgoing, pad=copy.pad, span=span),
            channel.send(outgoing, groups.group_of(self.here, spans, self.grid)),
        ]
        # An idle core receives too. That must not cost it values which it will need.
        arrival = copy.dst if not active or self._is_scratch(copy, siblings) else self._buffer(tile, "arrival", span)
        kept = [] if arrival is copy.dst else [elementwise(ir.Copy(arrival, copy.dst, span=span), self.names)]
        served = _when(groups.is_here(holder, self.here), serve, span)
        return (*served, channel.receive(arrival, holder), *_when(ex.all_of(*active), kept, span))

    def _is_scratch(self, copy: ir.Copy, siblings: ir.Body) -> bool:
        """Whether a copy fills a buffer that only the statements after it use."""
        buffer, later = copy.dst.memory, set(walk.statements(siblings[siblings.index(copy) :]))
        users = (s for s in walk.statements(self.block.launch.body) if buffer in walk.find(s, ir.Buffer, nested=False))
        return copy.dst.is_whole and all(s in later for s in users)

    def _assembled(self, copy: ir.Copy, tile: ir.Region, spans: Sequence[bool], active: Conditions) -> ir.Body:
        """For one group of cores after another, each owner sends a whole tile, of which its own elements are kept."""
        span, sharding = copy.span, self.shards[tile.memory].sharding  # type: ignore[index]
        split = [n for n in (0, 1) if sharding.splits(n)]
        channel, outgoing, piece = self._channel(tile, span), *(self._buffer(tile, r, span) for r in ("part", "piece"))
        shared = [c for c in active if walk.variables(c).isdisjoint(self.here[n] for n in (0, 1) if spans[n])]

        def fill(value: Callable[[Sequence[ir.Expr]], ir.Expr]) -> ir.Body:
            at = tuple(ir.Var(self.names.fresh("i")) for _ in tile.shape)
            store = ir.Store(copy.dst.memory, ex.element(copy.dst, at), value(at), span=span)
            return _when(ex.all_of(*active), [ir.Map(at, tile.shape, (store,), span=span)], span)

        def take(owner: Place) -> ir.Body:
            def merged(at: Sequence[ir.Expr]) -> ir.Expr:
                owned = _overlaps(sharding, owner, ex.element(tile, at), [1] * len(tile.origin))
                old = ir.Load(copy.dst.memory, ex.element(copy.dst, at))
                return ex.where(owned, ir.Load(piece.memory, tuple(at)), old)

            steps = [channel.receive(piece, owner), *fill(merged)]
            return _when(_overlaps(sharding, owner, tile.origin, tile.extents), steps, span)

        def iteration(user: Place) -> ir.Body:
            theirs = self._on(user, tile)
            serve = [
                ir.Copy(self._localized(theirs), outgoing, pad=copy.pad, span=span),
                channel.send(outgoing, groups.group_of(user, spans, self.grid)),
            ]
            served = _when(_overlaps(sharding, self.here, theirs.origin, tile.extents), serve, span)
            taken = _when(groups.is_here(user, self.here), self._over(split, take, span), span)
            return _when(self._on(user, ex.all_of(*shared)), [*served, *taken], span)

        padded = fill(lambda _: copy.pad or ex.const(0, tile.dtype))
        return (*padded, *self._over([n for n in split if not spans[n]], iteration, span))

    def _store(self, copy: ir.Copy, active: Conditions) -> ir.Body:
        """One core after another sends its tile to all that hold a part of it. Each one's shard clips the write."""
        access, span = self.remote[copy], copy.span
        sharding, tile = self.shards[access.tensor].sharding, replace(copy.dst, origin=access.origin)
        self.account.append(f"{span}: tiles of `{access.tensor.name}` are sent to the cores that hold them.")
        channel, arrival = self._channel(tile, span), self._buffer(tile, "arrival", span)

        def give(owner: Place) -> ir.Body:
            holds = _overlaps(sharding, owner, tile.origin, tile.extents)
            return _when(holds, [channel.send(copy.src, ir.Cores(*owner))], span)

        def iteration(writer: Place) -> ir.Body:
            theirs = self._on(writer, tile)
            given = _when(groups.is_here(writer, self.here), self._over(self.differing, give, span), span)
            keep = [channel.receive(arrival, writer), ir.Copy(arrival, self._localized(theirs), span=span)]
            kept = _when(_overlaps(sharding, self.here, theirs.origin, tile.extents), keep, span)
            return _when(self._on(writer, ex.all_of(*active)), [*given, *kept], span)

        return self._over(self.differing, iteration, span)


def _overlaps(sharding: Sharding, core: Place, origin: Sequence[ir.Expr], extents: Sequence[int]) -> ir.Expr:
    """Whether a box has elements in a core's shard, judging by the axes that are split."""
    tests: list[ir.Expr] = []
    for axis in sorted({sharding.axes[n] or 0 for n in (0, 1) if sharding.splits(n)}):
        start, stop = sharding.bounds(axis, core)
        tests += [ex.lt(start, ex.add(origin[axis], extents[axis])), ex.lt(origin[axis], stop)]
        tests += [] if sharding.is_even(axis) else [ex.lt(start, stop)]
    return ex.all_of(*tests)
