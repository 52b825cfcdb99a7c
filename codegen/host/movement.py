"""Copies, signals, sends and prints. A copy happens at once; a send, as soon as its receiver is ready."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from corelane.codegen.host.atomics import NULL
from corelane.codegen.host.boxes import Window, copy_box
from corelane.codegen.host.core import TRUE, Core, Index, Place
from corelane.codegen.host.layout import LaunchLayout
from corelane.codegen.host.records import MESSAGE, STATE, aligned
from corelane.codegen.host.scheduler import frame_of
from corelane.codegen.host.slots import slot_address
from corelane.codegen.llvm.builder import Value, i64
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import int64
from corelane.dataflow.ir.expressions import constant_strides

Moving = ir.Copy | ir.SharedLoad | ir.Signal | ir.Send | ir.Receive | ir.Print


def printed_values(statement: ir.Print) -> list[tuple[ir.Expr | ir.Region, int]]:
    """What a print logs after the word that names its site, each with its room."""
    values = [part for part in statement.parts if not isinstance(part, str)]
    return [(value, aligned(value.nbytes, 8) if isinstance(value, ir.Region) else 8) for value in values]


def shared_word(core: Core, key: object, frame: Value | None = None) -> Value:
    """A word of a frame that other threads touch too. It is not reached through `core.frame`, which LLVM trusts."""
    return core.f.offset(frame or frame_of(core.f, core.state, core.index), core.layout.frame.offset(key))


class MovementCode(Core):
    def __init__(self, layout: LaunchLayout, name: str, s: Moving) -> None:
        super().__init__(layout, name)
        match s:
            case ir.Copy() | ir.SharedLoad():
                self._copy(s)
            case ir.Signal():
                self._signal(s)
            case ir.Send() | ir.Receive():
                self._post(s)
            case ir.Print():
                self._print(s)
        self.f.emit("ret i1 0")

    @contextmanager
    def _each(self, cores: ir.Cores) -> Iterator[Value]:
        f = self.f
        row, column, rows, columns = map(self.value, (cores.row, cores.column, cores.rows, cores.columns))
        with f.loop(row, f.add(row, rows)) as r, f.loop(column, f.add(column, columns)) as c:
            yield f.add(f.mul(r, self.layout.launch.grid[1]), c)

    def _reference(self, region: ir.Region) -> tuple[Place, tuple[int, ...]] | None:
        """The words of a slot that holds a reference."""
        slot = region.memory
        if not isinstance(slot, ir.Slot) or slot.ring not in self.layout.references:
            return None
        rank = len(self.layout.references[slot.ring].source.tensor.shape)
        return Place(slot_address(self, slot.ring, self.leaf(ir.SlotNumber(slot))), (1,), int64), (rank,)

    def _copy(self, s: ir.Copy | ir.SharedLoad) -> None:
        f, reference = self.f, self._reference(s.dst)
        if isinstance(s.dst.memory, ir.Tensor):
            window, source, moves = Window(self, s.dst), self.region_place(s.src), TRUE
            if any(forwarded.copy is s for forwarded in self.layout.forwarded_outputs.values()):
                moves = f.compare("ne", source.pointer, window.place.pointer)
            with f.when(moves):
                window.store(source)
            return
        to, shape = reference or (self.region_place(s.dst), s.dst.shape)
        if isinstance(s.src.memory, ir.Tensor):
            if reference:
                for axis, at in enumerate(s.src.origin):
                    f.store(self.value(at), self.address(to, [axis]))
            else:
                Window(self, s.src).load(to, s.pad or ex.const(0, to.dtype))
            return
        passed_on = self._reference(s.src) if reference else None
        source = passed_on[0] if passed_on else self.region_place(s.src)
        if isinstance(s, ir.SharedLoad) or s.cores is None:
            copy_box(self, to, source, shape)
            return
        with self._each(s.cores) as core:
            away = f.mul(f.binary("sub", core, self.index), STATE.get(f, self.state, "data_bytes"))
            copy_box(self, to._replace(pointer=f.offset(to.pointer, away)), source, shape)

    def _signal(self, s: ir.Signal) -> None:
        """A counter is kept less its initial value, since frames start as zero."""
        f = self.f
        value = f.add(self.value(s.value), -s.semaphore.initial if s.op == "set" else 0)
        change = f"atomicrmw {'xchg' if s.op == 'set' else 'add'}"
        if s.cores is None:
            f.op("i64", f"{change} {shared_word(self, s.semaphore)}, {value} acq_rel")
            return
        with self._each(s.cores) as core:
            frame = frame_of(f, self.state, core)
            f.op("i64", f"{change} {shared_word(self, s.semaphore, frame)}, {value} acq_rel")
            f.call("void", "corelane_wake", self.state, frame)

    def _post(self, s: ir.Send | ir.Receive) -> None:
        f, layout, sends = self.f, self.layout, isinstance(s, ir.Send)
        region, peers = (s.src, s.cores) if isinstance(s, ir.Send) else (s.dst, s.sender)
        region = ex.squeezed(region)
        place, shape = (region.is_whole and self._reference(region)) or (self.region_place(region), region.shape)
        message, own = f.variable(f"[{len(MESSAGE.fields)} x i64]"), frame_of(f, self.state, self.index)
        fields: dict[str, Index] = {"sends": int(sends), "owner": own, "site": layout.site[s], "base": place.pointer}
        fields |= {"pending": shared_word(self, s.transfer or s), "box": self._box(region, place, shape, s)}
        for field, value in fields.items():
            MESSAGE.put(f, message, field, value)
        with self._each(peers) as peer:
            sender = self.index if sends else peer
            MESSAGE.put(f, message, "match", f.add(sender, layout.launch.pipes.index(s.pipe) << 32))
            f.call("void", "corelane_post", self.state, frame_of(f, self.state, peer) if sends else own, message)

    def _box(self, region: ir.Region, place: Place, shape: tuple[int, ...], s: ir.Stmt) -> Value:
        """Describe a message's memory in the frame, which outlasts this function."""
        f, item = self.f, place.dtype.itemsize
        signature = self.layout.signatures.setdefault((region.shape, region.dtype), len(self.layout.signatures))
        words = [i64(signature), i64(len(shape)), i64(item)]
        for count, stride in zip(shape, place.strides, strict=True):
            words += [i64(count), f.mul(i64(item), stride)]
        box = f.offset(frame_of(f, self.state, self.index), self.layout.frame.offset((s, "box"), 8 * len(words)))
        for n, word in enumerate(words):
            f.store(word, f.offset(box, 8 * n))
        return box

    def _print(self, s: ir.Print) -> None:
        f, values = self.f, printed_values(s)
        record = f.call("ptr", "corelane_log", self.state, i64(8 + sum(room for _, room in values)))
        with f.when(f.compare("ne", record, NULL)):
            f.store(i64(self.layout.number << 32 | self.layout.site[s]), record)
            at = 8
            for value, room in values:
                if isinstance(value, ir.Region):
                    to = Place(f.offset(record, at), constant_strides(value.shape), value.dtype)
                    copy_box(self, to, self.region_place(value), value.shape)
                else:
                    self.write(self.value(value), f.offset(record, at), value.dtype)
                at += room
