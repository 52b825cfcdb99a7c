"""Communication generation: the transfers that bring each tile from its owners to its users, and back.

isl decides whether a tile always lies in the core's own shard, or in one shard of its row or column. The first is a
plain copy, and the second a broadcast, which makes a matmul SUMMA. Any other tile comes in pieces, as a halo does.
An owner has to serve tiles that it does not use itself, so all cores go through the loops around a transfer in step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TypeVar

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError, Span
from corelane.dataflow.ir import affine, groups, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.ports import Channel, Port
from corelane.dataflow.ir.sharding import Shard, Sharding
from corelane.polyhedral.mapping.reuse import MappingPlan
from corelane.polyhedral.model.accesses import BlockProgram, Guard, NestAccess, NestLoop
from corelane.polyhedral.model.owners import Owners, Place, holds_part, split_axes
from corelane.polyhedral.model.relations import Solver
from corelane.polyhedral.staging.boxes import elementwise

T = TypeVar("T")
Conditions = tuple[ir.Expr, ...]


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Remote(Port):
    """A tile that the readers of all cores fetch together. Its expressions are those of the core `here`."""

    shard: Shard = field()
    here: tuple[ir.Var, ...]
    tile: ir.Region  # in the whole tensor
    busy: ir.Expr  # whether this core has any use for it
    wanted: ir.Expr  # by this core's group
    spans: tuple[bool, ...]  # whether a group stretches over all rows, and over all columns
    holder: tuple[ir.Expr, ...] | None  # the one core that has all of the tile, if there always is one
    distances: tuple[range, ...]  # in rows and in columns, to the cores that have any of it
    sizes: dict[int, tuple[int, ...]]  # without a holder, those of its pieces along each axis that is split
    overhangs: bool
    forward: bool

    @property
    def in_group(self) -> bool:
        return all(spans or each == range(1) for spans, each in zip(self.spans, self.distances, strict=True))


def when(condition: ir.Expr, body: Sequence[ir.Stmt], span: Span) -> ir.Body:
    if condition == ex.FALSE or not body:
        return ()
    return tuple(body) if condition == ex.TRUE else (ir.If(condition, tuple(body), span=span),)


def in_shard(sharding: Sharding, origin: Sequence[ir.Expr], core: Place) -> tuple[ir.Expr, ...]:
    """A place in the whole tensor, counted from the start of a core's shard."""
    axes = ((at, sharding.bounds(axis, core)[0]) for axis, at in enumerate(origin))
    return tuple(at if start == ex.ZERO else affine.collected(ex.sub(at, start)) for at, start in axes)


class Exchanges:
    """`block` is one core's whole program under the plan, and its two indices are the core's row and column."""

    def __init__(self, block: BlockProgram, plan: MappingPlan, solver: Solver, names: Names) -> None:
        self.block, self.space, self.schedule, self.shards = block, plan.space, plan.schedule, plan.space.shards
        self.solver, self.names, self.here, self.grid = solver, names, block.launch.blocks, plan.space.machine.mesh.grid
        self.differing = [n for n in (0, 1) if n not in plan.schedule.repeated and self.grid[n] > 1]
        self.account: list[str] = []
        placed = (access for access in block.accesses if access.tensor in self.shards)
        self.remote = {access.statement: access for access in placed if not self._is_local(access)}
        for access in self.remote.values():
            if not access.is_copy or not block.is_static(access):
                is_tile = access.is_copy or any(
                    access.statement.span == a.statement.span for a, _ in self.space.prepared.kept
                )
                why = "data decides where or whether it happens" if is_tile else "it is not a whole tile"
                raise CompileError(
                    f"this may touch another core's shard of `{access.tensor.name}`, but cannot be a transfer: {why}",
                    access.statement.span,
                    "Move tiles with T.copy at places that indices decide, or replicate a tensor that is only read.",
                )

    def _owners(self, access: NestAccess) -> Owners:
        return Owners(self.block, access, self.shards[access.tensor].sharding, self.solver)

    def _is_local(self, access: NestAccess) -> bool:
        owners = self._owners(access)
        if access.mode == "read":
            return owners.lies_on(self.here)
        # Cores that run the same blocks each write their own part. Otherwise a replica needs the others' results too.
        own_part = all(map(owners.sharding.splits, self.differing))
        whole_result = access.mode == "write" or owners.lies_on(self.here)
        return whole_result and own_part and owners.lies_on(self.here, self.differing)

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
                # An index stays a formula of the core only if every core works it out.
                for defines, statements in groupby(run, self.block.definitions.__contains__):
                    own = self._localized(tuple(statements))
                    result += own if defines else when(ex.all_of(*active), own, own[0].span)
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
        otherwise = self._in_step(s.otherwise, depth + 1, (*active, ex.op("not", condition)))
        # A part sends its partial result before it waits for the whole, which it may own.
        return (*then, *otherwise) if self._first_remote(s.otherwise) else (*otherwise, *then)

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

    def _localized(self, node: T) -> T:
        def change(item: object) -> object:
            if not isinstance(item, ir.Region | ir.Load | ir.Store | ir.Atomic) or item.memory not in self.shards:
                return None
            shard = self.shards[item.memory]  # type: ignore[index]
            if isinstance(item, ir.Region):
                return replace(item, memory=shard, origin=in_shard(shard.sharding, item.origin, self.here))
            return replace(item, memory=shard, indices=in_shard(shard.sharding, item.indices, self.here))

        return walk.rewrite(node, change)

    def _buffer(self, like: ir.Region, role: str, span: Span) -> ir.Region:
        buffer = ir.Buffer(self.names.fresh(f"{like.memory.name}_{role}"), like.dtype, like.shape, span=span)
        return ex.whole(buffer)

    def _channel(self, tile: ir.Region, span: Span) -> Channel:
        return Channel(tile.memory.name, tile.dtype, tile.shape, self.names, span)

    def _load(self, copy: ir.Copy, access: NestAccess, active: Conditions, siblings: ir.Body) -> ir.Body:
        owners, tile, span = self._owners(access), replace(copy.src, origin=access.origin), copy.span
        sharding, name, used = owners.sharding, access.tensor.name, walk.variables(tile.origin)
        spans = tuple(self.schedule.share and sharding.splits(n) and self.here[n] not in used for n in (0, 1))
        shared = [c for c in active if walk.variables(c).isdisjoint(self.here[n] for n in (0, 1) if spans[n])]
        first = tuple(map(owners.first, (0, 1)))
        holder = first if owners.lies_on(first) else None
        # Readers run ahead, so they cannot serve what changes. And a chip with pages cannot move any part of one.
        has_parts = not (access.tensor.dtype.is_packed or self.space.machine.mesh.tiled)
        if access.tensor in self.space.prepared.changing or not (holder or has_parts):
            self.account.append(f"{span}: each owner of a part sends a whole tile of `{name}`, and they are merged.")
            return self._assembled(copy, tile, spans, active, ex.all_of(*shared))
        remote = Remote(
            self.names.fresh(name),
            tile.dtype,
            tuple(map(ex.index, tile.shape)),
            (ex.ONE,) * len(tile.shape),
            span=span,
            pipe=ir.Pipe(self.names.fresh(f"{name}_pipe"), span=span),
            shard=self.shards[access.tensor],
            here=self.here,
            tile=tile,
            busy=ex.all_of(*active),
            wanted=ex.all_of(*shared),
            spans=spans,
            holder=holder,
            distances=tuple(range(1) if spans[n] else owners.distances(n, holder) for n in (0, 1)),
            sizes={} if holder else {axis: owners.sizes(axis) for axis in split_axes(sharding)},
            overhangs=not holder and owners.overhangs(),
            forward=self.schedule.forward,
        )
        self.account.append(f"{span}: {_told(remote)}.")
        # An idle core receives too. That must not cost it values which it will need.
        arrival = copy.dst if not active or self._is_scratch(copy, siblings) else self._buffer(tile, "arrival", span)
        kept = [] if arrival is copy.dst else [elementwise(ir.Copy(arrival, copy.dst, span=span), self.names)]
        source = ir.Region(remote, (ex.ZERO,) * len(tile.shape), tile.shape, tuple(range(len(tile.shape))))
        return (replace(copy, src=source, dst=arrival), *when(ex.all_of(*active), kept, span))

    def _is_scratch(self, copy: ir.Copy, siblings: ir.Body) -> bool:
        """Whether a copy fills a buffer that only the statements after it use."""
        buffer, later = copy.dst.memory, set(walk.statements(siblings[siblings.index(copy) :]))
        users = (s for s in walk.statements(self.block.launch.body) if buffer in walk.find(s, ir.Buffer, nested=False))
        return copy.dst.is_whole and all(s in later for s in users)

    def _assembled(
        self, copy: ir.Copy, tile: ir.Region, spans: Sequence[bool], active: Conditions, wanted: ir.Expr
    ) -> ir.Body:
        """For one group of cores after another, each owner sends a whole tile, of which its own elements are kept."""
        span, sharding = copy.span, self.shards[tile.memory].sharding  # type: ignore[index]
        split = [n for n in (0, 1) if sharding.splits(n)]
        channel, outgoing, piece = self._channel(tile, span), *(self._buffer(tile, r, span) for r in ("part", "piece"))

        def fill(value: Callable[[Sequence[ir.Expr]], ir.Expr]) -> ir.Body:
            at = tuple(ir.Var(self.names.fresh("i")) for _ in tile.shape)
            store = ir.Store(copy.dst.memory, ex.element(copy.dst, at), value(at), span=span)
            return when(ex.all_of(*active), [ir.Map(at, tile.shape, (store,), span=span)], span)

        def take(owner: Place) -> ir.Body:
            def merged(at: Sequence[ir.Expr]) -> ir.Expr:
                owned = holds_part(sharding, owner, ex.element(tile, at), [1] * len(tile.origin))
                old = ir.Load(copy.dst.memory, ex.element(copy.dst, at))
                return ex.where(owned, ir.Load(piece.memory, tuple(at)), old)

            steps = [channel.receive(piece, owner), *fill(merged)]
            return when(holds_part(sharding, owner, tile.origin, tile.extents), steps, span)

        def iteration(user: Place) -> ir.Body:
            theirs = self._on(user, tile)
            serve = [
                ir.Copy(self._localized(theirs), outgoing, pad=copy.pad, span=span),
                channel.send(outgoing, groups.group_of(user, spans, self.grid)),
            ]
            served = when(holds_part(sharding, self.here, theirs.origin, tile.extents), serve, span)
            taken = when(groups.is_here(user, self.here), self._over(split, take, span), span)
            return when(self._on(user, wanted), [*served, *taken], span)

        padded = fill(lambda _: copy.pad or ex.const(0, tile.dtype))
        return (*padded, *self._over([n for n in split if not spans[n]], iteration, span))

    def _store(self, copy: ir.Copy, active: Conditions) -> ir.Body:
        """One core after another sends its tile to all that hold a part of it. Each one's shard clips the write."""
        access, span = self.remote[copy], copy.span
        sharding, tile = self.shards[access.tensor].sharding, replace(copy.dst, origin=access.origin)
        self.account.append(f"{span}: tiles of `{access.tensor.name}` are sent to the cores that hold them.")
        channel, arrival = self._channel(tile, span), self._buffer(tile, "arrival", span)
        split = [n for n in self.differing if sharding.splits(n)]

        replicas = [n in self.differing and not sharding.splits(n) for n in (0, 1)]

        def give(owner: Place) -> ir.Body:
            holds = holds_part(sharding, owner, tile.origin, tile.extents)
            return when(holds, [channel.send(copy.src, groups.group_of(owner, replicas, self.grid))], span)

        def iteration(writer: Place) -> ir.Body:
            theirs = self._on(writer, tile)
            given = when(groups.is_here(writer, self.here), self._over(split, give, span), span)
            keep = [channel.receive(arrival, writer), ir.Copy(arrival, self._localized(theirs), span=span)]
            kept = when(holds_part(sharding, self.here, theirs.origin, tile.extents), keep, span)
            return when(self._on(writer, ex.all_of(*active)), [*given, *kept], span)

        return self._over(self.differing, iteration, span)


def _told(remote: Remote) -> str:
    name = remote.shard.name
    group = {(True, True): "the mesh", (False, True): "its row", (True, False): "its column"}.get(remote.spans)  # type: ignore[arg-type]
    if not remote.holder:
        return f"tiles of `{name}` come in pieces from their owners" + (
            f", each to a whole {group[4:]}" if group else ""
        )
    if not remote.in_group:
        return f"the owner of each tile of `{name}` sends it to the {group[4:] if group else 'core'} that wants it"
    return (
        f"the owner of each tile of `{name}` {'forwards it through' if remote.forward else 'broadcasts it to'} {group}"
    )
