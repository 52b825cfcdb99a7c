"""Copy elision: finding the rings whose slots need only say which block of a tensor they stand for.

If a ring is only ever filled with whole blocks of a tensor that the launch does not write, and is only read after its
wait, then nothing can tell when the tensor is read. Its loads, multicasts and sends pass on the block's origin, and
the consumer looks at the tensor itself, or at a packed copy that all cores share.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from corelane.codegen.host.cpu import Cpu
from corelane.codegen.host.tiling import Packing, packing, reads_right_once
from corelane.dataflow import ir
from corelane.dataflow.analysis.rings import RingUse
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk


class TensorBlocks(NamedTuple):
    """The blocks that a ring holds. `axes` has the tensor's axis for each of the slot's that is longer than 1."""

    tensor: ir.Tensor
    shape: tuple[int, ...]
    axes: tuple[int | None, ...]
    pad: str  # as text, so that NaN equals itself

    @property
    def region(self) -> ir.Region:
        kept = [(size, axis) for size, axis in zip(self.shape, self.axes, strict=True) if axis is not None]
        origin = (ex.ZERO,) * len(self.tensor.shape)
        return ir.Region(self.tensor, origin, tuple(size for size, _ in kept), tuple(axis for _, axis in kept))


@dataclass(frozen=True)
class Reference:
    source: TensorBlocks
    pad: ir.Const
    packed: tuple[Packing, tuple[int, ...]] | None  # the one way in which matmuls read it, and along which axes
    shared: bool  # several cores are sure to want each block
    held_singly: bool  # the consumer pops each block before it waits for the next


class _Survey:
    """What a launch does with its rings."""

    def __init__(self, launch: ir.Launch, aliased: frozenset[str], cpu: Cpu) -> None:
        self.family: dict[object, set[object]] = defaultdict(set)  # rings and pipes that pass blocks to each other
        self.loads: dict[ir.Ring, dict[TensorBlocks, ir.Const]] = defaultdict(dict)
        self.uses: dict[ir.Ring, set[tuple[Packing, tuple[int, ...]] | None]] = defaultdict(set)
        self.reasons: dict[object, str] = {}
        self.shared: set[object] = set()
        self._cpu, self._aliased, self._written = cpu, aliased, walk.written_tensors(launch)
        self._reserved = {s.slot for s in walk.launch_statements(launch) if isinstance(s, ir.Reserve)}
        for statement in walk.launch_statements(launch):
            self._visit(statement)

    def _join(self, a: object, b: object) -> None:
        merged = self.family[a] | self.family[b] | {a, b}
        self.family.update(dict.fromkeys(merged, merged))
        self.shared |= {a, b}

    def _visit(self, s: ir.Stmt) -> None:
        reads, writes = walk.reads(s), walk.writes(s)
        match s:
            case ir.Rebind():
                self.reasons[s.slot.ring] = "a name stands for several of its slots"
            case ir.Send(src=end) | ir.Receive(dst=end):
                ring = _whole_ring(end)
                if ring is None or (isinstance(s, ir.Receive) and end.memory not in self._reserved):
                    self.reasons[s.pipe] = "its pipe also carries other things than whole slots"
                else:
                    self._join(ring, s.pipe)
                    reads, writes = [load.memory for load in walk.find(s, ir.Load)], []
            case ir.Copy() | ir.SharedLoad() if (ring := _whole_ring(s.dst)) and s.dst.memory in self._reserved:
                if isinstance(s.src.memory, ir.Tensor):
                    self._load(s, s.src.memory, ring)
                    writes = []
                elif (origin := _whole_ring(s.src)) and origin.shape == ring.shape:
                    self._join(origin, ring)
                    reads, writes = [load.memory for load in walk.find(s, ir.Load)], []
            case ir.Matmul():
                for side, operand in (("left", s.a), ("right", s.b)):
                    direct = side == "right" and reads_right_once(s, self._cpu)
                    if (ring := _whole_ring(operand)) and operand.memory not in self._reserved and not direct:
                        self.uses[ring].add((packing(s, side, self._cpu), operand.axes))  # type: ignore[arg-type]
                        reads.remove(operand.memory)
        for slot in (*reads, *writes):
            if isinstance(slot, ir.Slot):
                self.uses[slot.ring].add(None)
                if slot in writes or slot in self._reserved:
                    self.reasons[slot.ring] = f"{s.span} computes it, fills a part of it or reads it before its push"

    def _load(self, s: ir.Copy | ir.SharedLoad, tensor: ir.Tensor, ring: ir.Ring) -> None:
        along = dict(zip(s.dst.axes, s.src.axes, strict=True))
        axes = tuple(along[axis] if size > 1 else None for axis, size in enumerate(ring.shape))
        pad = s.pad or ex.const(0, ring.dtype)
        self.loads[ring][TensorBlocks(tensor, ring.shape, axes, repr(pad.value))] = pad
        if tensor in self._written or tensor.name in self._aliased:
            self.reasons[ring] = f"`{tensor.name}` may be written meanwhile"
        if isinstance(s, ir.SharedLoad) and (s.group.rows, s.group.columns) != (ex.ONE, ex.ONE):
            self.shared.add(ring)


def _whole_ring(region: ir.Region) -> ir.Ring | None:
    return region.memory.ring if isinstance(region.memory, ir.Slot) and region.is_whole else None


def find_references(launch: ir.Launch, aliased: frozenset[str], cpu: Cpu, notes: list[str]) -> dict[ir.Ring, Reference]:
    """The rings that hold references. Each ring that is loaded from a tensor gets a note."""
    survey, use, references = _Survey(launch, aliased, cpu), RingUse(launch), {}
    for ring in launch.rings:
        family = [other for other in (*launch.rings, *launch.pipes) if other is ring or other in survey.family[ring]]
        rings = [member for member in family if isinstance(member, ir.Ring)]
        sources = {source: pad for member in rings for source, pad in survey.loads[member].items()}
        reason = next((survey.reasons[member] for member in family if member in survey.reasons), None)
        if len(sources) > 1 or len({(member.shape, member.dtype) for member in rings}) > 1:
            reason = "it is filled from different kinds of block"
        if sources and reason:
            notes.append(f"`{ring.name}` holds copies, because {reason}.")
        elif sources:
            ((source, pad),) = sources.items()
            packed = next(iter(survey.uses[ring])) if len(survey.uses[ring]) == 1 else None
            shared = any(member in survey.shared for member in family)
            references[ring] = Reference(source, pad, packed, shared, use.holds_one(ir.Wait, ring))
            how = "packed for the matmul once for all cores" if packed else "read in place where they can be"
            notes.append(f"`{ring.name}` holds references to blocks of `{source.tensor.name}`, which are {how}.")
    return references
