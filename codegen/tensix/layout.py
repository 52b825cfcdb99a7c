"""How tensors are cut into pages, and where a launch's blocks lie in L1."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from corelane.codegen.tensix import chips, mailbox
from corelane.dataflow import ir
from corelane.dataflow.analysis import occupancy
from corelane.dataflow.errors import CapacityError
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import DType
from corelane.dataflow.machine.paging import (
    FACE,
    PAGE,
    TILE,
    PageLayout,
    held_as,
    local_bytes,
    local_layout,
    page_bytes,
    storage_bytes,
    tile_element,
)
from corelane.dataflow.passes.capacity import PADDING, SMALLER, Usage

__all__ = ["FACE", "PAGE", "TILE", "PageLayout", "held_as", "local_bytes", "local_layout", "page_bytes", "tile_element"]

SLACK = 4 * PAGE  # at the end of L1: a page that is read from the middle of a line may reach this far on


@dataclass(frozen=True)
class Paging:
    """A tensor in DRAM. Pages go round the banks. The elements past its edges, and one more page, hold `padding`."""

    layout: PageLayout
    padding: float
    keeps_padding: bool  # whether the kernel reads it too, so that a write must leave those elements alone


def pad_of(copy: ir.Copy) -> float:
    return 0 if copy.pad is None else copy.pad.value


def tensor_paging(kernel: ir.Kernel, aliased: frozenset[str]) -> dict[ir.Tensor, Paging]:
    """Cut each tensor as the blocks that it is copied to and from are cut, so that whole pages move."""
    copies = [s for launch in kernel.launches for s in walk.launch_statements(launch) if isinstance(s, ir.Copy)]
    result = {}
    for tensor in kernel.tensors:
        rank = len(tensor.shape)
        same = [t for t in kernel.tensors if t is tensor or ({t.name, tensor.name} <= aliased and len(t.shape) == rank)]
        reads = [copy for copy in copies if copy.src.memory in same]
        ends = [(copy.src, copy.dst) for copy in reads] + [(c.dst, c.src) for c in copies if c.dst.memory in same]
        votes = Counter(layout for far, near in ends if (layout := _matching(far, near)))
        layout = votes.most_common(1)[0][0] if votes else PageLayout(None, rank - 1 if rank else None)
        result[tensor] = Paging(layout, pad_of(reads[0]) if reads else 0, bool(reads))
    return result


def _matching(far: ir.Region, near: ir.Region) -> PageLayout | None:
    assert not isinstance(near.memory, ir.Tensor)
    layout = local_layout(near.memory.shape)
    axes: dict[int | None, int] = dict(zip(near.axes, far.axes, strict=True))
    return PageLayout(axes.get(layout.row_axis), axes[layout.column_axis]) if layout.column_axis in axes else None


def is_supported(dtype: DType) -> bool:
    return not dtype.is_float or dtype.bits <= 32


class Memory:
    """One launch's use of L1. Every core has the same plan, in which blocks that no core holds together overlap."""

    def __init__(
        self,
        kernel: ir.Kernel,
        launch: ir.Launch,
        chip: chips.Chip,
        pipe_bytes: int = 0,
        held: occupancy.Holders | None = None,
    ) -> None:
        self.kernel, self.chip = kernel, chip
        self.end = mailbox.ARGUMENTS + 8 * (2 + len(kernel.tensors) + len(kernel.scalars))
        self._places: dict[object, int] = {}
        # The host writes these words before a launch. Any that the NoC touches needs 16 bytes to itself.
        self.counters = self.place("counters", 32)
        for ring in launch.rings:
            self.place(("counters", ring), 8)
        self.initial = {self.place(semaphore, 16): semaphore.initial for semaphore in launch.semaphores}
        self.pipes = self.place("pipes", pipe_bytes)
        self.control_end = self.end
        self._held = held or occupancy.holders(kernel, launch)
        self._sizes = {storage: storage_bytes(storage) for storage in self._held}
        overlay = occupancy.Overlay(self._sizes, self._held)
        start = self.place("blocks", overlay.nbytes)
        self._places |= {storage: start + offset for storage, offset in overlay.offsets.items()}

    def place(self, key: object, size: int = 0) -> int:
        """The address of something, which gets `size` bytes when it is first asked for."""
        if key not in self._places:
            alignment = self.chip.network.read_alignment
            self._places[key] = -(-self.end // alignment) * alignment
            self.end = self._places[key] + size
        return self._places[key]

    def block(self, memory: ir.Buffer | ir.Ring) -> int:
        return self.place(memory, storage_bytes(memory))

    def check_capacity(self) -> None:
        limit = self.chip.l1_bytes - SLACK
        if self.end > limit:
            usage = Usage.of("L1", limit, self.end, self._sizes, self._held)
            raise CapacityError(
                f"the kernel needs {self.end:,} bytes of L1 on {usage.where}, with its code, "
                f"and {self.chip.title} has {limit:,}{usage.listed()}",
                usage.span or self.kernel.span,
                f"{PADDING} {SMALLER}",
            )
