"""From a launch as the user wrote it to one serial program whose every Copy can leave the compute program."""

from __future__ import annotations

from dataclasses import dataclass, replace

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.tile import TileKernel, TileLaunch
from corelane.polyhedral.model.accesses import BlockProgram, NestAccess
from corelane.polyhedral.model.dependences import Aliases, Overlap, ordered_copies, overlaps
from corelane.polyhedral.model.rates import Rates
from corelane.polyhedral.model.relations import Solver
from corelane.polyhedral.staging.address_slice import AddressSlice, tables
from corelane.polyhedral.staging.boxes import staged, unstaged
from corelane.polyhedral.staging.frames import find_frames, framed, without_repeats
from corelane.polyhedral.staging.guards import unconditional
from corelane.polyhedral.staging.lifetimes import Slotted, slotted
from corelane.polyhedral.staging.pieces import in_pieces


@dataclass(frozen=True)
class Prepared:
    block: BlockProgram
    slots: Slotted
    changing: set[ir.Tensor]
    overlaps: dict[ir.Tensor, Overlap]
    kept: list[tuple[NestAccess, str]]  # the copies that stay in the compute program, and why
    has_frames: bool  # whether some of its loads are, or could be, cut from frames


def prepare(
    kernel: TileKernel,
    launch: TileLaunch,
    aliases: Aliases,
    solver: Solver,
    names: Names,
    machine: Rates,
    with_frames: bool = False,
) -> Prepared:
    scalars, sizes = kernel.scalars, [size for tensor in kernel.tensors for size in tensor.shape]

    def analysed(body: ir.Body, known: BlockProgram | None = None) -> BlockProgram:
        if known and known.launch.body == body:
            return known
        return BlockProgram(replace(launch, body=body), scalars, sizes)

    block = analysed(in_pieces(_with_resets(launch, scalars), names))
    room = machine.staging_room(launch.body)
    block = analysed(unconditional(block, solver), block)
    block = analysed(staged(block, aliases, names, room, thorough=not machine.has_caches), block)
    changing = aliases.changing(block)
    block = analysed(without_repeats(block, changing, machine.mesh), block)
    body = block.launch.body

    execute_only = AddressSlice(body, changing).execute_only
    reasons = dict.fromkeys(execute_only, "computed values decide where or whether it happens")
    reasons |= dict.fromkeys(tables(body, execute_only), "its data steers other copies")
    # With private memories, the order is settled once each core's transfers are known.
    ordered = set() if machine.placed else ordered_copies(block, reasons, aliases, solver)
    reasons |= dict.fromkeys(ordered, "it must keep its order with another access of the block to the same elements")
    kept = [(a, reasons[a.statement]) for a in block.accesses if a.is_copy and a.statement in reasons]

    seen = [a.tensor for a in block.accesses if a.mode != "write" or not a.is_copy or a.statement in reasons]
    unordered = [t for t in kernel.tensors if t not in changing or not any(aliases.meet(t, other) for other in seen)]
    flit = int(machine.link_rate) * machine.is_paged
    frames = [] if machine.has_caches or machine.placed else list(find_frames(block, changing, reasons, room, flit))
    body = framed(body, frames, names) if with_frames else body
    slots = slotted(unstaged(body, reasons, names), names, unordered, fuses=not machine.has_caches)
    return Prepared(
        analysed(slots.body), slots, changing, overlaps(block, solver), kept, any(frame.saves for frame in frames)
    )


def _with_resets(launch: TileLaunch, scalars: tuple[ir.Var, ...]) -> ir.Body:
    """A variable starts at zero in every block, but a core runs many blocks."""
    early = walk.read_unassigned(launch.body, (*launch.blocks, *scalars))
    resets = (ir.Assign(var, ex.const(0, var.dtype), span=launch.span) for var in early)
    return (*resets, *launch.body)
