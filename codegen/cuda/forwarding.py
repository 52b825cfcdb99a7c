"""Load forwarding across cores: a core that is only handed a block of a constant tensor loads that block itself.

The L2 cache shares it far quicker than cores can. The copies, and a handshake with nothing left to guard, go:

    p = reserve left
    if core.column == 0:
      copy a[i, k] -> p; wait until ready == 7                  p = reserve left
      copy p -> p on the row; signal arrived on the row    ->   copy a[i, k] -> p
    else:                                                       push left
      signal ready on the first; wait until arrived
    push left
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from corelane.codegen.cuda.relays import Relay, relays, shared_ends
from corelane.codegen.cuda.transfers import Move
from corelane.dataflow import ir
from corelane.dataflow.analysis.privacy import writes_privately
from corelane.dataflow.analysis.rings import RingStep
from corelane.dataflow.ir import walk
from corelane.dataflow.passes.dead_code import without_dead_code

_PROOF_BUDGET = 200_000  # events


def forwarded(kernel: ir.Kernel, launch: ir.Launch, aliased: Collection[str], note: Callable[[str], None]) -> ir.Launch:
    """The statements that remain keep their identity, but for those with bodies."""
    constant = {tensor for tensor in kernel.tensors if tensor.name not in aliased} - walk.written_tensors(launch)
    result, done = launch, list[Relay]()
    for relay in relays(launch):
        if isinstance(outcome := _obstacle(relay, constant) or _attempt(kernel, result, relay, constant), str):
            note(f"the blocks of {_names(relay)} go from core to core: {outcome}")
        else:
            result, done = outcome, [*done, relay]
    harmless = bool(done) and _is_ordered(kernel, result, aliased)
    for relay in done:
        outcome = "are loaded by each core for itself" if harmless else "go from core to core"
        note(f"the blocks of {_names(relay)} {outcome}" + ": their handshake may order other accesses" * (not harmless))
    return result if harmless else launch


def _names(relay: Relay) -> str:
    memories = [part for part in relay.used or relay.parts if isinstance(part, ir.Ring | ir.Buffer)]
    return ", ".join(sorted(f"`{memory.name}`" for memory in memories))


def _obstacle(relay: Relay, constant: set[ir.Tensor]) -> str:
    for s in relay.fills:
        if not isinstance(s, Move):
            return f"line {s.span.line} computes them"
        if s.src.memory not in constant:
            return f"the launch may write `{s.src.memory.name}`"
    for s in (*relay.fills, *relay.moves):
        if not all(isinstance(region.memory, ir.Tensor) or region.is_whole for region, _ in walk.regions(s)):
            return f"line {s.span.line} moves part of a block"
    return "they are used outside a circular buffer" * any(isinstance(memory, ir.Buffer) for memory in relay.used)


def _attempt(kernel: ir.Kernel, launch: ir.Launch, relay: Relay, constant: set[ir.Tensor]) -> ir.Launch | str:
    from corelane.codegen.cuda import provenance  # few kernels need the stepper

    try:
        loads = provenance.loads_at_reserves(kernel, launch, relay, constant)
    except provenance.Unknown as reason:
        return str(reason)
    gone = relay.parts - relay.used
    dropped = {*relay.moves, *relay.fills}
    dropped |= {s for s in walk.launch_statements(launch) if relay.steps(s) and not _is_kept(s, relay)}
    handles = walk.find([s for s in _transfers(launch) if s not in dropped], ir.Transfer)

    def rewritten(body: ir.Body) -> ir.Body:
        result: list[ir.Stmt] = []
        for s in body:
            if s not in dropped and not (isinstance(s, ir.Await) and s.transfer not in handles):
                result.append(walk.with_bodies(s, rewritten))
                result += [loads[s]] if isinstance(s, ir.Reserve) and s in loads else []
        return tuple(result)

    programs = [replace(p, body=body) for p in launch.programs if (body := without_dead_code(rewritten(p.body)))]
    if any(slot.ring in gone for program in programs for slot in walk.find(program.body, ir.Slot)):
        return "their numbers are used"
    rings, semaphores = (tuple(x for x in own if x not in gone) for own in (launch.rings, launch.semaphores))
    pipes = tuple(pipe for pipe in launch.pipes if pipe not in gone)
    return replace(launch, programs=tuple(programs), rings=rings, semaphores=semaphores, pipes=pipes)  # type: ignore[arg-type]


def _is_kept(step: ir.Stmt, relay: Relay) -> bool:
    return isinstance(step, RingStep) and walk.ring_of(step) in relay.used


def _transfers(launch: ir.Launch) -> list[ir.Stmt]:
    return [s for s in walk.launch_statements(launch) if isinstance(s, ir.Copy | ir.Send | ir.Receive)]


def _is_ordered(kernel: ir.Kernel, launch: ir.Launch, aliased: Collection[str]) -> bool:
    """Whether a launch that has lost some of its waits still fixes the order of all accesses that conflict."""
    statements = list(walk.launch_statements(launch))
    remote = any(isinstance(s, ir.SemaphoreWait) or (isinstance(s, ir.Copy) and s.cores) for s in statements)
    if not remote and not shared_ends(launch) and writes_privately(kernel, launch, aliased):
        return True
    # The checker lets atomics come in any order.
    if kernel.scalars or aliased or any(s.old or s.op == "exchange" for s in statements if isinstance(s, ir.Atomic)):
        return False
    from corelane.dataflow.checker.proof import check

    return check(replace(kernel, launches=(launch,)), budget=_PROOF_BUDGET).status == "proved"
