"""Proves a long launch without stepping all of it, by taking apart what repeats and what does not.

Synchronisation repeats: it is checked with loop counters hidden (see `recurrence`), and on one core if all are alike.
Addresses do not: the accesses to written tensors are stepped in full but on their own, and must not need any ordering
between threads. This can fail where the full check succeeds, but never the other way round.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from corelane.dataflow import expressions as ex
from corelane.dataflow import ir, stepping, walk
from corelane.dataflow.checker.analysis import Analysis
from corelane.dataflow.checker.budget import Budget
from corelane.dataflow.checker.findings import Doubted, Findings
from corelane.dataflow.checker.recurrence import SkippingMachine
from corelane.dataflow.checker.tensors import Coverage, Layout, contended
from corelane.dataflow.errors import Error
from corelane.dataflow.stepping.dependence import Dependence, Leaf, controls, leaves_loop
from corelane.dataflow.stepping.events import Rectangle
from corelane.dataflow.stepping.footprints import regions
from corelane.dataflow.stepping.machine import Machine, threads_of
from corelane.dataflow.stepping.translation import Scalars

_AXES = ir.CoreIndex(0), ir.CoreIndex(1)


def summarise(
    kernel: ir.Kernel,
    launch: ir.Launch,
    scalars: Scalars,
    layouts: Mapping[ir.Tensor, Layout],
    coverage: Coverage,
    budget: Budget,
) -> tuple[int, list[str]]:
    """The events proved, and the warnings. Raises Doubted if there is no proof this way, or a fault if it finds one."""
    everything, tensors = tuple(program.body for program in launch.programs), contended(launch, layouts)
    if any(walk.find(everything, kind) for kind in (ir.SlotNumber, ir.Rebind)):
        raise Doubted("blocks are chosen by number")
    if any(load.src.memory in tensors for load in walk.find(everything, ir.SharedLoad)):
        raise Doubted("a shared load reads what the launch writes")
    findings = Findings(None, None)
    events = _synchronisation(kernel, launch, scalars, findings, budget)
    try:
        _shared_sources(kernel, launch, scalars, budget)
        if tensors:
            alone = _sliced(launch, lambda s: not tensors.isdisjoint(walk.reads(s) + walk.writes(s)))
            threads = threads_of(alone)
            with budget.metering(
                Machine(alone, threads, stepping.streams(kernel, threads, scalars, None, tensors))
            ) as m:
                Analysis(m, findings, layouts, coverage, set(), with_locals=False).feed(m.run())
    except Error as error:
        raise Doubted(error.message) from None  # the orderings that were left out may well rule it out
    return events, list(findings.warnings.values())


# Synchronisation.


def _synchronisation(kernel: ir.Kernel, launch: ir.Launch, scalars: Scalars, findings: Findings, budget: Budget) -> int:
    cores, extra = 1, frozenset[Leaf]()
    if (single := _representative(launch, budget)) is not None:
        cores, extra, launch = launch.grid[0] * launch.grid[1], frozenset(_AXES), single
    hidden = [_steady_counters(program.body) | extra for program in launch.programs]
    programs = (replace(p, body=_merged(p.body, Dependence(p.body, h))) for p, h in zip(launch.programs, hidden))  # noqa: B905
    launch = replace(launch, programs=tuple(programs))
    with budget.metering(SkippingMachine(launch, kernel.scalars, scalars, hidden, None)) as machine:
        machine.analyse(findings)
    return (machine.count + machine.skipped) * cores


def _can_hide(body: ir.Body, hidden: Iterable[Leaf]) -> bool:
    """Whether synchronisation, and where transfers land in local memory, are the same whatever these values are."""
    dependence = Dependence(body, hidden)
    for s in walk.statements(body):
        if dependence.obstacle(s):
            return False
        if isinstance(s, ir.Copy | ir.Send | ir.Receive | ir.SharedLoad):
            places = (
                at for region, _ in regions(s) if not isinstance(region.memory, ir.Tensor) for at in region.origin
            )
            if any(dependence.on_data(at) and not Dependence(body).on_data(at) for at in places):
                return False
    return True


def _steady_counters(body: ir.Body) -> frozenset[Leaf]:
    counters = [s.var for s in walk.statements(body) if isinstance(s, ir.For)]
    return frozenset(counters if _can_hide(body, counters) else (v for v in counters if _can_hide(body, [v])))


def _merged(body: ir.Body, dependence: Dependence) -> ir.Body:
    """With each nest of loops whose counters are hidden made one loop, which comes round sooner."""
    result = []
    for s in body:
        if isinstance(s, ir.Map) or dependence.is_opaque(s):
            result.append(s)
            continue
        s = walk.with_bodies(s, lambda inner: _merged(inner, dependence))
        if isinstance(s, ir.For) and s.body and isinstance(inner := s.body[-1], ir.For):
            steps = all(
                isinstance(each, ir.Assign) and each.var in dependence.unknown and not walk.reads(each)
                for each in s.body[:-1]
            )
            turns = [_constant_turns(loop) for loop in (s, inner) if loop.var in dependence.unknown]
            if steps and len(turns) == 2 and 0 < turns[0] * turns[1] < 1 << 62 and not leaves_loop(inner.body):
                stop = ex.index(turns[0] * turns[1])
                s = replace(inner, start=ex.ZERO, stop=stop, step=ex.ONE, body=s.body[:-1] + inner.body)
        result.append(s)
    return tuple(result)


def _constant_turns(loop: ir.For) -> int:
    start, stop, step = map(ex.constant, controls(loop))
    return 0 if start is None or stop is None or not step else max(-((start - stop) // step), 0)


def _representative(launch: ir.Launch, budget: Budget) -> ir.Launch | None:
    """The launch on one core, if all synchronise alike and only within themselves.

    Shared loads may remain if each splits the grid into groups. The cores can then go in step, through the
    order that one core takes alone.
    """
    statements = list(walk.launch_statements(launch))
    if any(map(walk.communicates, statements)):
        return None
    loads = [s for s in statements if isinstance(s, ir.SharedLoad)]

    def alone(node: object) -> ir.Stmt | None:
        return replace(node, group=ir.Cores(ex.ZERO, ex.ZERO), sender=None) if isinstance(node, ir.SharedLoad) else None

    programs = tuple(replace(program, body=walk.rewrite(program.body, alone)) for program in launch.programs)
    if all(_can_hide(p.body, _AXES) for p in programs) and all(_splits_grid(s, launch.grid, budget) for s in loads):
        return replace(launch, grid=(1, 1), programs=programs)
    return None


def _splits_grid(load: ir.SharedLoad, grid: tuple[int, int], budget: Budget) -> bool:
    """Whether every core's group holds that core, and all of that group's cores name it and one sender in it."""
    whole, sender = Rectangle(0, 0, *grid), load.sender or load.group
    parts = load.group.row, load.group.column, load.group.rows, load.group.columns, sender.row, sender.column
    budget.spend(whole.size)
    named = Counter[tuple[int, ...]]()
    for core in whole.members():
        at = dict(zip(_AXES, map(ex.index, core), strict=True))
        values = [value for part in walk.substitute(parts, at) if (value := ex.constant(part)) is not None]
        if len(values) < len(parts):
            return False
        group = Rectangle(*values[:4])
        if not (group.covers(core) and group.covers((values[4], values[5]))):
            return False
        named[tuple(values)] += 1
    return all(cores == values[2] * values[3] for values, cores in named.items())


# Addresses.


def _shared_sources(kernel: ir.Kernel, launch: ir.Launch, scalars: Scalars, budget: Budget) -> None:
    """Show that the cores of each shared load ask for the same block."""
    unsure = tuple(program for program in launch.programs if not _sources_agree(program.body))
    if unsure:
        loads = _sliced(replace(launch, programs=unsure), lambda s: isinstance(s, ir.SharedLoad))
        threads = threads_of(loads)
        with budget.metering(Machine(loads, threads, stepping.streams(kernel, threads, scalars))) as machine:
            if not all(event.accesses[0].exact for event in machine.run() if event.kind == "shared_load"):
                raise Doubted("the source of a shared load depends on data")
        if machine.blocked():
            raise Doubted("shared loads do not pair up")


def _sources_agree(body: ir.Body) -> bool:
    """Whether each load's group lies along axes that decide neither its source nor which loads are made."""
    loads = walk.find(body, ir.SharedLoad)
    by_axes: dict[tuple[Leaf, ...], list[ir.SharedLoad]] = {}
    for load in loads:
        sizes = load.group.rows, load.group.columns
        by_axes.setdefault(tuple(a for a, size in zip(_AXES, sizes, strict=True) if size != ex.ONE), []).append(load)
    # Loads along different axes could name the same rectangle only if a size that is not written as 1 turns out so.
    if len(by_axes) > 1 and any(None in map(ex.constant, (s.group.rows, s.group.columns)) for s in loads):
        return False
    for axes, alike in by_axes.items():
        dependence = Dependence(body, axes)
        if any(dependence.on_data(*s.src.origin, *_numbers(s.group)) for s in alike):
            return False
        for s in walk.statements(body):
            if dependence.is_opaque(s) and not set(alike).isdisjoint(walk.statements([s])):
                return False
    return True


def _numbers(cores: ir.Cores) -> tuple[ir.Expr, ...]:
    return cores.row, cores.column, cores.rows, cores.columns


def _sliced(launch: ir.Launch, wanted: Callable[[ir.Stmt], bool]) -> ir.Launch:
    """The launch with only the wanted statements, their awaits, and what steers them. Every slot stays bound."""
    programs = []
    for program in launch.programs:
        kept = {s for s in walk.statements(program.body) if wanted(s)}
        transfers, size = set(walk.find(tuple(kept), ir.Transfer)), -1
        kept |= {s for s in walk.statements(program.body) if isinstance(s, ir.Await) and s.transfer in transfers}
        body: ir.Body = ()
        while size < len(kept):
            size, body = len(kept), _only(program.body, kept)
            read = set(walk.find(body, ir.Var))
            kept |= {s for s in walk.statements(program.body) if not read.isdisjoint(_own_variables(s))}
        if body:
            bound = tuple(ir.Rebind(slot, ex.ZERO) for slot in walk.find(body, ir.Slot))
            programs.append(replace(program, body=bound + body))
    return replace(launch, programs=tuple(programs))


def _own_variables(s: ir.Stmt) -> list[ir.Var]:
    return [s.var] if isinstance(s, ir.For) else [] if walk.bodies(s) else walk.assigned([s])


def _only(body: ir.Body, kept: set[ir.Stmt]) -> ir.Body:
    """These statements, the branches and loops around them, and the ways out of those loops."""
    needed = (s for s in body if leaves_loop((s,)) or not kept.isdisjoint(walk.statements([s])))
    return tuple(walk.with_bodies(s, lambda inner: _only(inner, kept)) for s in needed)
