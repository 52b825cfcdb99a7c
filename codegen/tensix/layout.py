"""How tensors are cut into pages, and where a launch's blocks lie in L1."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from corelane.codegen.tensix import chips, mailbox
from corelane.dataflow import ir
from corelane.dataflow.analysis import occupancy
from corelane.dataflow.errors import CapacityError
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import DType
from corelane.dataflow.ir.sharding import Core, Sharding, Stacked, is_local, shard_shape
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
from corelane.dataflow.passes.capacity import PADDING, SMALLER, Usage, shard_bytes

__all__ = ["FACE", "PAGE", "TILE", "PageLayout", "held_as", "local_bytes", "local_layout", "page_bytes", "tile_element"]

SLACK = 4 * PAGE  # at the end of L1: a page that is read from the middle of a line may reach this far on


@dataclass(frozen=True)
class Spread:
    """The memories that hold a tensor's pages, from one address in each: the L1 of `cores`, or else the DRAM banks.

    Pages go round them in turn, unless there is a `shard`. They then form a matrix `width` pages wide, which is cut
    into shards of so many rows and columns, and those go to the cores row by row.
    """

    cores: tuple[Core, ...] = ()
    shard: tuple[int, int] | None = None
    width: int = 0

    def locate(self, page: ir.Expr, banks: int) -> tuple[ir.Expr, ir.Expr]:
        """The number of a page's memory, and its place among the pages there."""
        if self.shard is None:
            count = len(self.cores) or banks
            return ex.mod(page, count), ex.floordiv(page, count)
        (rows, columns), row, column = self.shard, ex.floordiv(page, self.width), ex.mod(page, self.width)
        memory = ex.add(ex.mul(ex.floordiv(row, rows), -(-self.width // columns)), ex.floordiv(column, columns))
        return memory, ex.add(ex.mul(ex.mod(row, rows), columns), ex.mod(column, columns))


@dataclass(frozen=True)
class Paging:
    """A tensor on the chip. The elements past its edges, and one more page, hold `padding`.

    If that is None, those elements may hold anything, and there is no such page.
    """

    layout: PageLayout
    padding: float | None
    keeps_padding: bool = True  # whether a write must leave those elements alone, since something reads them
    spread: Spread = Spread()
    stride: int = 0  # from one page to the next in a memory, if another library has chosen that


def _behind_grid(layout: PageLayout) -> PageLayout:
    """A shard's layout, in a tensor whose first two axes are the core's."""
    row, column = (None if axis is None else axis + 2 for axis in (layout.row_axis, layout.column_axis))
    return PageLayout(row, column)


def lasting_paging(shape: Sequence[int], sharding: Sharding | None) -> Paging:
    """For a tensor that stays on the chip, whichever kernel takes it. With a `sharding`, it has the stacked shards."""
    if sharding is None:
        layout = local_layout(shape)
        return Paging(layout if layout.axes else PageLayout(None, len(shape) - 1 if shape else None), 0)
    own = local_layout(shape[2:])
    if not sharding.is_local:
        return Paging(_behind_grid(own), 0)
    # Each shard is laid out as a block of its shape is, so that its core can compute on it.
    pages = ex.constant(own.pages(shape[2:])) or 1
    return Paging(_behind_grid(own), None, False, Spread(tuple(sharding.cores()), (1, pages), pages))


def shard_paging(tensor: ir.Tensor) -> Paging:
    assert isinstance(tensor, Stacked)
    return lasting_paging((*tensor.sharding.grid, *shard_shape(tensor)), tensor.sharding)


def pad_of(copy: ir.Copy) -> float:
    return 0 if copy.pad is None else copy.pad.value


def tensor_paging(
    kernel: ir.Kernel, aliased: frozenset[str], given: Sequence[Paging | None] = ()
) -> dict[ir.Tensor, Paging]:
    """Cut each tensor as the blocks that it is copied to and from are cut, so that whole pages move.

    Those that are on the chip already have their paging `given`.
    """
    copies = [s for launch in kernel.launches for s in walk.launch_statements(launch) if isinstance(s, ir.Copy)]
    result = {tensor: shard_paging(tensor) for tensor in kernel.tensors if is_local(tensor)}
    result |= {tensor: paging for tensor, paging in zip(kernel.tensors, given, strict=False) if paging}
    for tensor in [tensor for tensor in kernel.tensors if tensor not in result]:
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
        self.end = mailbox.moved(chip, mailbox.ARGUMENTS) + 8 * (2 + len(kernel.tensors) + len(kernel.scalars))
        self._places: dict[object, int] = {}
        # The host writes these words before a launch. Any that the NoC touches needs 16 bytes to itself.
        self.counters = self.place("counters", 32)
        for ring in launch.rings:
            self.place(("counters", ring), 8)
        self.initial = {self.place(semaphore, 16): semaphore.initial for semaphore in launch.semaphores}
        self.pipes = self.place("pipes", pipe_bytes)
        self.multicast_tickets = self.place("multicast tickets", 64)  # one for each channel of each NoC
        self.traffic = self.place("traffic", mailbox.TRAFFIC.size)
        self.guest = mailbox.GuestWords(self.place("guest", mailbox.GUEST_BYTES)) if chip.guest else None
        self.control_end = self.end
        self._held = held if held is not None else occupancy.holders(kernel, launch)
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
        shards = shard_bytes(self.kernel, padded=True)
        needed, limit = self.end + sum(shards.values()), self.chip.l1_bytes - SLACK
        if needed > limit:
            usage = Usage.of("L1", limit, needed, self._sizes, self._held, shards)
            raise CapacityError(
                f"the kernel needs {needed:,} bytes of L1 on {usage.where}, with its code, "
                f"and {self.chip.title} has {limit:,}{usage.listed()}",
                usage.span or self.kernel.span,
                f"{PADDING} {SMALLER}",
            )
