"""Where a ring's slots are, and turning a slot that holds a reference into data that its consumer can read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from corelane.codegen.host.atomics import NULL
from corelane.codegen.host.boxes import Window
from corelane.codegen.host.core import TRUE, Core, Place, unit_axis
from corelane.codegen.host.forwarding import ForwardedOutput
from corelane.codegen.host.layout import LaunchLayout, Shelf
from corelane.codegen.host.packing import pack
from corelane.codegen.host.prefetching import aim, aim_at_tensor
from corelane.codegen.host.records import STATE, aligned
from corelane.codegen.host.scheduler import frame_of
from corelane.codegen.llvm.builder import Value, i64
from corelane.dataflow import ir
from corelane.dataflow.ir.expressions import constant_strides

_UNSEEN, _SEEN, _PACKING, _READY = range(4)  # a cached block's mark


def slot_address(core: Core, ring: ir.Ring, number: Value) -> Value:
    """A reference is the block's origin, a word for each axis of the tensor."""
    reference = core.layout.references.get(ring)
    size = 8 * len(reference.source.tensor.shape) if reference else ring.slot_bytes
    return _nth(core, ring, number, ring.depth, aligned(size) if size > 256 else aligned(size, 8))


def _nth(core: Core, key: object, number: Value, count: int, size: int) -> Value:
    start = core.f.offset(core.data, core.layout.data.offset(key, count * size))
    return core.f.offset(start, core.f.mul(core.f.binary("urem", number, count), size))


class Resolution(Core):
    """Runs after a wait, and leaves the block's address and strides in the slot's handle."""

    def __init__(self, layout: LaunchLayout, name: str, slot: ir.Slot) -> None:
        super().__init__(layout, name)
        self._slot, self._reference = slot, layout.references[slot.ring]
        self._number = self.recall((slot, "number"), "i64")
        self._window = Window(self, self._reference.source.region, self._origin(self._number))
        self._long = [axis for axis, size in enumerate(slot.shape) if size > 1]
        if self._reference.packed:
            self._resolve_packed()
        else:
            self._resolve_plain()
        self.f.emit("ret i1 0")

    def _origin(self, number: Value) -> list[Value]:
        record, rank = slot_address(self, self._slot.ring, number), len(self._reference.source.tensor.shape)
        return [self.f.load("i64", self.f.offset(record, 8 * n)) for n in range(rank)]

    @contextmanager
    def _following(self) -> Iterator[list[Value]]:
        """Emit code for when the ring's next block has been pushed already, and give its origin."""
        number = self.f.add(self._number, 1)
        with self.f.when(self.f.compare("slt", number, self.recall((self._slot.ring, "pushed"), "i64"))):
            yield self._origin(number)

    def _own_storage(self, size: int) -> Value:
        count = 1 if self._reference.held_singly else self._slot.ring.depth
        return _nth(self, (self._slot.ring, "blocks"), self._number, count, aligned(size))

    def _resolve_plain(self) -> None:
        f, slot, window = self.f, self._slot, self._window
        own = Place(self._own_storage(slot.ring.slot_bytes), constant_strides(window.region.shape), slot.dtype)
        if self.is_viewed(slot.ring):
            own = self._view(own)
            for axis, stride in zip(self._long, own.strides, strict=True):
                f.store(i64(stride), self.word((slot, axis)))
            # Unless its origin is known, the next block is taken to be as far on as this one was.
            here = f.convert("ptrtoint", own.pointer, "i64")
            step = f.binary("sub", here, self.recall((slot, "pointer"), "i64"))
            f.store(f.offset(own.pointer, step), self.word((slot, "upcoming")))
            if self.looks_ahead(slot.ring):
                with self._following() as origin:
                    f.store(self.address(window.tensor, origin), self.word((slot, "upcoming")))
        else:
            window.load(own, self._reference.pad)
        f.store(own.pointer, self.word((slot, "pointer")))

    def _view(self, spare: Place) -> Place:
        """The block where it lies in the tensor, or a padded copy in `spare` if it overhangs."""
        f, window = self.f, self._window
        with f.when(f.binary("xor", window.inside, -1)):
            window.load_edge(spare, self._reference.pad)
        pairs = zip(window.place.strides, spare.strides, strict=True)
        strides = tuple(a if a == b else f.select(window.inside, i64(a), b) for a, b in pairs)
        return Place(f.select(window.inside, window.place.pointer, spare.pointer), strides, spare.dtype)

    def _shelved(self, shelf: Shelf, origin: Sequence[Value], size: int) -> tuple[Value, Value, Value]:
        """Whether the cache has a place for the block at this origin, and the addresses of its mark and its data."""
        f, index, fits = self.f, i64(0), TRUE
        for at, length, extent in zip(origin, self._window.sizes, self._window.region.extents, strict=True):
            regular = f.binary("and", f.compare("ult", at, length), f.compare("eq", f.binary("urem", at, extent), 0))
            count = f.binary("udiv", f.add(length, extent - 1), extent)
            index, fits = f.add(f.mul(index, count), f.binary("udiv", at, extent)), f.binary("and", fits, regular)
        marks = frame_of(f, self.state, STATE.get(f, self.state, "cores"))  # they follow the last core's frame
        block = f.offset(STATE.get(f, self.state, "cache", "ptr"), f.add(f.mul(index, size), shelf.blocks))
        fits = f.binary("and", fits, f.compare("ult", index, shelf.capacity))
        return fits, f.offset(marks, f.add(index, shelf.marks)), block

    def _resolve_packed(self) -> None:
        """Use the cache's copy if there is one. A block enters the cache once it is known to be wanted twice."""
        assert self._reference.packed
        f, slot, (form, axes) = self.f, self._slot, self._reference.packed
        shelf = self.layout.shelves[self._reference.source, self._reference.packed]
        result, filling = f.variable("ptr", self._own_storage(form.nbytes)), f.variable("i1", Value("i1", "0"))
        fits, mark, block = self._shelved(shelf, self._window.origin, form.nbytes)
        with f.when(fits):
            with f.when(self._is_ready(mark)):
                f.store(block, result)
                f.jump("packed")
            wanted = _UNSEEN if self._reference.shared else _SEEN
            claim = f.op("{i8, i1}", f"cmpxchg {mark}, i8 {wanted}, i8 {_PACKING} monotonic monotonic")
            for won in f.branches(f.op("i1", f"extractvalue {claim}, 1")):
                if won:
                    f.store(block, result)
                    f.store(TRUE, filling)
                else:
                    f.op("{i8, i1}", f"cmpxchg {mark}, i8 {_UNSEEN}, i8 {_SEEN} monotonic monotonic")
        source = self._view(self._spare()).along([self._long.index(a) if a in self._long else None for a in axes])
        pack(self, f.load("ptr", result), source, form)
        with f.when(f.load("i1", filling)):
            f.emit(f"store atomic i8 {_READY}, {mark} release, align 1")
        f.place("packed")
        f.store(f.load("ptr", result), self.word((slot, "pointer")))
        aim(self, slot, f.load("ptr", result), 0)
        with self._following() as origin:
            fits, mark, block = self._shelved(shelf, origin, form.nbytes)
            aim_at_tensor(self, slot, self.moved(self._window.tensor, origin))
            with f.when(fits), f.when(self._is_ready(mark)):
                aim(self, slot, block, form.nbytes)

    def _is_ready(self, mark: Value) -> Value:
        return self.f.compare("eq", self.f.op("i8", f"load atomic i8, {mark} acquire, align 1"), _READY)

    def _spare(self) -> Place:
        """Room for an overhanging block, dense along the tensor's own dense axis, so that one loop packs both."""
        shape = self._window.region.shape
        dense = unit_axis(self._window.place.strides, shape)
        order = sorted(range(len(shape)), key=lambda axis: axis == dense)
        strides = dict(zip(order, constant_strides([shape[axis] for axis in order]), strict=True))
        pointer = self.scratch("edge", self._slot.ring.slot_bytes)
        return Place(pointer, tuple(strides[axis] for axis in range(len(shape))), self._slot.dtype)


def announce(core: Core, forwarded: ForwardedOutput) -> None:
    """Before the consumer's wait: say where the block will go."""
    f, ring = core.f, forwarded.wait.slot.ring
    window = Window(core, forwarded.destination)
    f.store(f.add(core.recall((ring, "waited"), "i64"), 1), core.word((ring, "announced")))
    f.store(core.recall((ring, "destination"), "ptr"), core.word((ring, "previous")))
    f.store(f.select(window.inside, window.place.pointer, NULL), core.word((ring, "destination")))


def bind_forwarded(core: Core, slot: ir.Slot, number: Value, reserved: bool) -> None:
    """Point a handle at the block's announced destination, or at the ring's own memory if there was none in time."""
    f, ring, forwarded = core.f, slot.ring, core.layout.forwarded_outputs[slot.ring]
    destination, own = core.recall((ring, "destination"), "ptr"), slot_address(core, ring, number)
    if reserved:
        in_time = f.compare("eq", core.recall((ring, "announced"), "i64"), f.add(number, 1))
        direct = f.binary("and", in_time, f.compare("ne", destination, NULL))
        f.store(f.select(direct, i64(1), 0), _nth(core, (ring, "direct"), number, ring.depth, 8))
    else:
        direct = f.compare("ne", f.load("i64", _nth(core, (ring, "direct"), number, ring.depth, 8)), 0)
    pointer = f.select(direct, destination, own)
    f.store(pointer, core.word((slot, "pointer")))
    there = core.place(forwarded.destination.memory).along(forwarded.destination.axes)
    for axis, stride in zip(forwarded.copy.src.axes, there.strides, strict=True):
        dense = i64(constant_strides(slot.shape)[axis])
        f.store(f.select(direct, stride, dense), core.word((slot, axis)))
    # The next block will probably be as far on as this one was.
    step = f.binary("sub", *(core.recall((ring, which), "i64") for which in ("destination", "previous")))
    f.store(f.select(direct, f.offset(pointer, step), own), core.word((slot, "upcoming")))
