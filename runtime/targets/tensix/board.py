"""A chip that Corelane has to itself: its tensors, which stay between calls, and its launches."""

from __future__ import annotations

import gc
import math
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from corelane.codegen.tensix import chips, elf, mailbox
from corelane.codegen.tensix.layout import PAGE, SLACK, Paging, is_supported, lasting_paging, page_bytes
from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError, CapacityError, DeviceError, Span
from corelane.dataflow.ir.dtypes import DType, Format
from corelane.dataflow.ir.sharding import Core, Sharding
from corelane.dataflow.machine.paging import BLOCK_FLOATS
from corelane.runtime.memory.packed import zeros
from corelane.runtime.memory.resident import DeviceTensor, count_traffic
from corelane.runtime.targets.tensix.arenas import Arena, Room
from corelane.runtime.targets.tensix.connection import Connection, connected
from corelane.runtime.targets.tensix.devices import Place
from corelane.runtime.targets.tensix.images import LaunchImage
from corelane.runtime.targets.tensix.monitor import Monitor
from corelane.runtime.targets.tensix.pages import Array, as_pages, from_pages, page_count
from corelane.runtime.targets.tensix.resets import RESET_CLOCKS, Request, boot, reset

_FIRST_ADDRESS = 1 << 20  # the driver has uses for the start of each bank
_LEAST_FOR_KERNELS = 16 << 10  # of L1 above the code, which no shard may take
_FREE_SOME = "A tensor on a device is freed when its last reference goes."


class Resident(DeviceTensor):
    """Its pages lie at one address, in the DRAM banks or in the L1 of some cores."""

    paging: Paging
    formats = BLOCK_FLOATS

    def __init__(self, board: Board, dtype: DType, shape: tuple[int, ...], paging: Paging, start: int) -> None:
        super().__init__(dtype, shape, board.chip.title.lower(), start | bool(paging.spread.cores) << 40)
        self.board, self.chip, self.paging, self.start = board, board.chip, paging, start
        self.free = weakref.finalize(self, board.arena(paging).free, start)

    def cpu(self) -> Any:
        with opened(self.chip, tensors=[self]) as board:
            return board.download(self)

    def write(self, values: Any) -> None:
        with opened(self.chip, tensors=[self]) as board:
            board.upload(self, values)

    def beside(self, dtype: DType, shape: tuple[int, ...], sharding: Sharding | None) -> Resident:
        return stored(self.chip, dtype, shape, sharding)


class Board:
    """It lasts as long as its connection. What the chip held is lost with that."""

    def __init__(self, chip: chips.Chip, device: Connection) -> None:
        self.chip, self.device, self.grid = chip, device, (0, 0)
        self.dram = Arena(_FIRST_ADDRESS, chip.bank_bytes)
        self.l1 = Arena(mailbox.STATUS + _LEAST_FOR_KERNELS, chip.l1_bytes - SLACK, downwards=True)
        self.tensors: weakref.WeakSet[Resident] = weakref.WeakSet()
        self.rooms: dict[chips.Hart, Room] = {}
        self.is_running = False  # whether an error now would leave the cores in an unknown state

    # Tensors.

    def arena(self, paging: Paging) -> Arena:
        return self.l1 if paging.spread.cores else self.dram

    def _pages(self, shape: Sequence[int], paging: Paging) -> int:
        return page_count(shape, paging.layout) + (paging.padding is not None)

    def _parts(self, tensor: Resident, pages: int) -> list[tuple[Place, int, slice]]:
        """The pages that each bank or core holds, and their address there."""
        if cores := tensor.paging.spread.cores:
            each = pages // len(cores)
            places = (self.chip.worker(*core) for core in cores)
            return [(place, tensor.start, slice(n * each, (n + 1) * each)) for n, place in enumerate(places)]
        banks, offsets = tensor.chip.dram_banks, tensor.chip.bank_offsets
        return [(bank, tensor.start + offsets[n], slice(n, pages, len(banks))) for n, bank in enumerate(banks[:pages])]

    def allocate(self, dtype: DType, shape: tuple[int, ...], paging: Paging, what: str, span: Span | None) -> Resident:
        """Its contents are undefined."""
        arena, memories = self.arena(paging), len(paging.spread.cores or self.chip.dram_banks)
        size = -(-self._pages(shape, paging) // memories) * page_bytes(dtype)
        if (start := arena.allocate(size)) is None:
            gc.collect()
            start = arena.allocate(size)
        if start is None or max(shape, default=0) > chips.LARGEST_SIZE:
            memory, each = ("L1", "core") if arena is self.l1 else ("DRAM", "bank")
            gaps = [high - low for low, high in arena.gaps]
            if start is not None:
                arena.free(start)
            raise CapacityError(
                f"{what} does not fit in {self.chip.title}'s {memory}, in its pages: it needs {size:,} bytes of each "
                f"{each}, and {sum(gaps):,} are free"
                + f", at most {max(gaps):,} in one piece"
                * (max(gaps) < sum(gaps)),
                span,
                _FREE_SOME if arena.taken else "",
            )
        self.tensors.add(tensor := Resident(self, dtype, shape, paging, start))
        return tensor

    def upload(self, tensor: Resident, values: Any) -> None:
        paging = tensor.paging
        pages = as_pages(values, tensor._layout.dtype, paging.layout, paging.padding or 0)
        parts = self._parts(tensor, self._pages(tensor.shape, paging))
        requests = [("write", place, start, pages[part].tobytes()) for place, start, part in parts]
        self.device(requests)
        count_traffic(to_device=sum(len(request[-1]) for request in requests))

    def clear_padding(self, tensor: Resident, is_padded: bool) -> None:
        """Make zero what no kernel writes: the rest of its last pages or shards, and the page that follows it."""
        dtype, paging = tensor._layout.dtype, tensor.paging
        pages = page_count(tensor.shape, paging.layout)
        if is_padded or (paging.padding is not None and pages * PAGE != math.prod(tensor.shape)):
            blank = (
                zeros(tensor.shape, dtype, None) if isinstance(dtype, Format) else np.zeros(tensor.shape, dtype.numpy)
            )
            self.upload(tensor, blank)
        elif paging.padding is not None:
            row, bank = divmod(pages, len(tensor.chip.dram_banks))
            (place, start, _), size = self._parts(tensor, pages + 1)[bank], page_bytes(dtype)
            self.device([("write", place, start + row * size, bytes(size))])

    def download(self, tensor: Resident) -> Any:
        dtype, layout = tensor._layout.dtype, tensor.paging.layout
        pages: Array = np.empty((page_count(tensor.shape, layout), page_bytes(dtype)), np.uint8)
        parts = self._parts(tensor, len(pages))
        replies = self.device([("read", place, start, pages[part].nbytes) for place, start, part in parts])
        for (_, _, part), data in zip(parts, replies, strict=True):
            pages[part] = np.frombuffer(data, np.uint8).reshape(-1, pages.shape[1])
        count_traffic(from_device=sum(map(len, replies)))
        return from_pages(pages, tensor.shape, dtype, layout)

    def contents(self, tensors: Iterable[Resident]) -> list[tuple[Place, int, int]]:
        """Where some tensors lie, as places, addresses and sizes."""
        found = []
        for tensor in filter(lambda tensor: tensor.free.alive, tensors):
            pages, size = self._pages(tensor.shape, tensor.paging), page_bytes(tensor._layout.dtype)
            parts = self._parts(tensor, pages)
            found += [(place, start, len(range(pages)[part]) * size) for place, start, part in parts]
        return found

    # Launches.

    def check_room(self, kernel: ir.Kernel, images: Sequence[LaunchImage]) -> None:
        """A kernel's blocks lie below the shards of all tensors, whether they are its own or not."""
        end = max(image.end for image in images)
        if end > self.l1.gaps[0][1]:
            gc.collect()
        if end > (free := self.l1.gaps[0][1]):
            shards = [tensor for tensor in self.tensors if tensor.free.alive and tensor.paging.spread.cores]
            raise CapacityError(
                f"`{kernel.name}` needs {end:,} bytes of L1 on each core, with its code, and the shards that are there "
                f"leave {free:,}" + "".join(f"\n  shards of {each.dtype}{list(each.shape[2:])}" for each in shards),
                kernel.span,
                _FREE_SOME,
            )

    def _code(self, image: LaunchImage, cores: Sequence[Core]) -> dict[Core, list[tuple[int, bytes]]]:
        """What each core lacks of a launch's code. The stubs that start it are always written."""
        pieces: dict[Core, list[tuple[int, bytes]]] = {core: [] for core in cores}
        for code in image.codes:
            base, missing = code.base, set(cores)
            if base is None:
                hart = code.hart
                room = self.rooms.setdefault(hart, Room(hart.start + elf.ENTRY_BYTES, hart.start + hart.room))
                base, missing = room.place(code.data, code.size, cores)
            stub, text = code.linked(base)
            for core in cores:
                pieces[core] += [stub, text] if core in missing else [stub]
            count_traffic(code=len(missing) * code.size)
        return pieces

    def launch(self, kernel: ir.Kernel, image: LaunchImage, arguments: bytes, prints: bool = True) -> int:
        """Run it, and give the clocks that it took."""
        chip, device, cores = self.chip, self.device, image.cores
        self.is_running = True
        boot(chip, device, cores, kernel.span)
        requests: list[Request] = []
        for core, code in self._code(image, cores).items():
            pieces = [(mailbox.STATUS, image.control(core, arguments)), *code]
            requests += [("write", chip.worker(*core), *piece) for piece in pieces]
        # A reset must last some clocks. No core may start before all are ready, since it may signal at once.
        harts = [code.hart for code in image.codes]
        device([*requests, ("advance", RESET_CLOCKS), *(reset(chip, core, harts) for core in cores)])
        clocks = Monitor(chip, device, kernel, cores, image.facts, prints).run()
        image.count_traffic(device([("read", chip.worker(*core), *image.traffic) for core in cores]))
        self.is_running = False
        return clocks


_lock = threading.RLock()
_board: Board | None = None


@contextmanager
def opened(
    chip: chips.Chip, grid: tuple[int, int] = (1, 1), tensors: Sequence[Resident] = (), timed: bool = False
) -> Iterator[Board]:
    """The chip, with at least these cores. The tensors must still be on it.

    If it is to be `timed`, and holds nothing that would be lost, a simulator is started anew with its cost model.
    """
    global _board
    refusal = None
    with _lock:
        board = _board if _board and _board.chip.title == chip.title and _board.device.is_open else None
        _check_alive(tensors, board)
        contents = board.contents(board.tensors) if board else []
        if board and contents:  # a simulator that has only some cores is not made anew for fewer
            grid = max(grid[0], board.grid[0]), max(grid[1], board.grid[1])
        with connected(chip, grid, contents, timed and not contents) as device:
            if board is None or board.device is not device:
                board = _board = Board(chip, device)
            if (board.chip, board.grid) != (chip, grid) and device.has_only_grid:
                board.rooms.clear()
            board.chip, board.grid = chip, grid  # a card may have fewer banks for one mesh than for another
            _check_alive(tensors, board)
            try:
                yield board
            except CapacityError as error:  # which must not close the device, unless a launch raised it
                if board.is_running:
                    raise
                refusal = error
    if refusal:
        raise refusal


def stored(
    chip: chips.Chip, dtype: DType, shape: tuple[int, ...], sharding: Sharding | None, values: Any = None
) -> Resident:
    """A tensor that stays on the chip. With a `sharding`, the shape is that of the stacked shards."""
    if not is_supported(dtype):
        raise ArgumentError(f"{chip.title} has no {dtype}", hint="Its widest float is float32.")
    grid = sharding.grid if sharding and sharding.is_local else (1, 1)
    if grid[0] > chip.grid[0] or grid[1] > chip.grid[1]:
        cores = f"{chip.grid[0]} x {chip.grid[1]} cores"
        raise CapacityError(f"a {grid[0]} x {grid[1]} grid does not fit a {chip.title}, which has {cores}")
    what = f"a shard of {sharding}" if sharding else f"a tensor of shape {shape}"
    with opened(chip, grid) as board:
        tensor = board.allocate(dtype, shape, lasting_paging(shape, sharding), what, None)
        if values is None:
            board.clear_padding(tensor, bool(sharding and sharding.is_padded))
        else:
            board.upload(tensor, values)
    return tensor


def _check_alive(tensors: Sequence[Resident], board: Board | None) -> None:
    for tensor in tensors:
        if tensor.board is not board:
            raise DeviceError(
                f"{tensor} is lost, since its device has stopped or been closed",
                hint="A kernel that fails closes it, and so does using another device. Call to_device() again.",
            )
