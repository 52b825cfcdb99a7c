"""How blocks and tensors are cut into pages of 1,024 elements, and where a launch's blocks lie in L1."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from corelane.codegen.tensix import chips, mailbox
from corelane.dataflow import ir
from corelane.dataflow.errors import CapacityError
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import DType, bfloat16, float16, float32, int32

TILE, FACE, PAGE = 32, 16, 1024


def held_as(dtype: DType) -> DType:
    """The type of an element on the chip. Those that the vector unit cannot read are widened, which loses nothing."""
    if dtype.is_float:
        return float32 if dtype is float16 else bfloat16 if dtype.is_narrow else dtype
    return dtype if dtype.bits >= 32 else int32


def page_bytes(dtype: DType) -> int:
    return PAGE * held_as(dtype).itemsize


@dataclass(frozen=True)
class PageLayout:
    """With a `row_axis`, a page is a 32 x 32 tile, stored as four 16 x 16 faces. Without, it is a line of elements."""

    row_axis: int | None
    column_axis: int | None

    @property
    def tiled(self) -> bool:
        return self.row_axis is not None

    @property
    def axes(self) -> list[int]:
        """Those that a page extends along."""
        return [axis for axis in (self.row_axis, self.column_axis) if axis is not None]

    def side(self, axis: int | None) -> int:
        """A page's extent along an axis."""
        return 1 if axis not in self.axes else TILE if self.tiled else PAGE

    def order(self, rank: int) -> list[int]:
        """The axes, from the one along which pages are furthest apart."""
        return [axis for axis in range(rank) if axis not in self.axes] + self.axes

    def pages(self, shape: Sequence[int | ir.Expr]) -> ir.Expr:
        return ex.product([ex.cdiv(size, self.side(axis)) for axis, size in enumerate(shape)])

    def page(self, shape: Sequence[int | ir.Expr], at: Sequence[ir.Expr]) -> ir.Expr:
        axes = self.order(len(shape))
        counts = [ex.cdiv(shape[axis], self.side(axis)) for axis in axes]
        return ex.flattened([ex.floordiv(at[axis], self.side(axis)) for axis in axes], counts)

    def element(self, at: Sequence[ir.Expr]) -> ir.Expr:
        """The place of an element in its page."""
        if self.column_axis is None:
            return ex.ZERO
        if self.row_axis is None:
            return ex.mod(at[self.column_axis], PAGE)
        return tile_element(at[self.row_axis], at[self.column_axis])

    def run(self, axis: int, at: ir.Expr) -> ir.Expr:
        """How many elements along `axis` are adjacent, from index `at` on."""
        length = 1 if axis != self.column_axis else FACE if self.tiled else PAGE
        return ex.sub(length, ex.mod(at, length))


def tile_element(row: ir.Expr, column: ir.Expr) -> ir.Expr:
    def bits(index: ir.Expr, mask: int) -> ir.Expr:
        return ex.op("and", index, ex.index(mask))

    face = ex.add(ex.mul(bits(row, FACE), TILE), ex.mul(bits(column, FACE), FACE))
    return ex.add(face, ex.add(ex.mul(bits(row, FACE - 1), FACE), bits(column, FACE - 1)))


def local_layout(shape: Sequence[int]) -> PageLayout:
    """Tiles over the last two long axes, unless there are so few rows that lines waste less."""
    long = [axis for axis, size in enumerate(shape) if size > 1]
    if len(long) < 2:
        return PageLayout(None, long[0] if long else None)
    rows, columns = (shape[axis] for axis in long[-2:])
    in_lines = rows <= 8 and rows * math.ceil(columns / PAGE) < math.ceil(columns / TILE)
    return PageLayout(None if in_lines else long[-2], long[-1])


def local_bytes(memory: ir.Local | ir.Ring) -> int:
    """Of a buffer, or of one slot."""
    return (ex.constant(local_layout(memory.shape).pages(memory.shape)) or 0) * page_bytes(memory.dtype)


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
    """One launch's use of L1. Every core has the same plan."""

    def __init__(self, kernel: ir.Kernel, launch: ir.Launch, chip: chips.Chip, pipe_bytes: int = 0) -> None:
        self.kernel, self.chip = kernel, chip
        self.end = mailbox.ARGUMENTS + 8 * (2 + len(kernel.tensors) + len(kernel.scalars))
        self._places: dict[object, int] = {}
        self._blocks: dict[ir.Buffer | ir.Ring, int] = {}
        # The host writes these words before a launch. Any that the NoC touches needs 16 bytes to itself.
        self.counters = self.place("counters", 32)
        for ring in launch.rings:
            self.place(("counters", ring), 8)
        self.initial = {self.place(semaphore, 16): semaphore.initial for semaphore in launch.semaphores}
        self.pipes = self.place("pipes", pipe_bytes)
        self.control_end = self.end

    def place(self, key: object, size: int = 0) -> int:
        """The address of something, which gets `size` bytes when it is first asked for."""
        if key not in self._places:
            alignment = self.chip.network.read_alignment
            self._places[key] = -(-self.end // alignment) * alignment
            self.end = self._places[key] + size
        return self._places[key]

    def block(self, memory: ir.Buffer | ir.Ring) -> int:
        self._blocks[memory] = local_bytes(memory) * (memory.depth if isinstance(memory, ir.Ring) else 1)
        return self.place(memory, self._blocks[memory])

    def check_capacity(self) -> None:
        limit = self.chip.l1_bytes - 4 * PAGE  # a page that is read from the middle of a line may reach this far on
        if self.end <= limit:
            return
        largest = sorted(self._blocks, key=lambda memory: -self._blocks[memory])[:6]
        raise CapacityError(
            f"the kernel needs {self.end:,} bytes of L1 on each core, with its code, "
            f"and {self.chip.title} has {limit:,}\n"
            + "\n".join(f"  {memory.name}: {self._blocks[memory]:,} ({memory.span})" for memory in largest),
            largest[0].span if largest else self.kernel.span,
            "Blocks are padded to 32 x 32 tiles, and types other than bfloat16 and float8 take at least 32 bits. "
            "Use smaller blocks or shallower buffers.",
        )
