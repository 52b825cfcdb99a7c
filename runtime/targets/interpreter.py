"""The interpreter target: the stepping engine plus data, in NumPy. It is the oracle for the other targets."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from corelane.dataflow import ir, stepping
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import DType, Format
from corelane.dataflow.ir.formats import packed_memories
from corelane.dataflow.ir.operations import identity
from corelane.dataflow.stepping import arithmetic
from corelane.dataflow.stepping.events import BoxAccess, Core, Event, Thread, Trace
from corelane.dataflow.stepping.lanes import Array, Lanes
from corelane.dataflow.stepping.translation import Scalars, Values, outside, unbound
from corelane.runtime.cache import Artifact
from corelane.runtime.memory import packed, quantisation
from corelane.runtime.targets.printing import format_value
from corelane.runtime.targets.registry import Executable, Job, Options, Target


class InterpreterTarget(Target):
    name = "interpreter"
    has_shards = True

    def keeps_packed(self, kernel: ir.Kernel, options: Options) -> Collection[ir.Tensor | ir.Ring | ir.Buffer]:
        return packed_memories(kernel)

    def load(self, job: Job, artifact: Artifact) -> Executable:
        written = walk.written_tensors(*job.kernel.launches)

        def run(addresses: Sequence[int], scalars: Sequence[int | float], objects: Sequence[Any]) -> None:
            arrays = packed.arrays_of(objects)
            try:
                interpret(job.kernel, arrays, stepping.named_scalars(job.kernel, scalars))
            finally:
                for tensor, item, array in zip(job.kernel.tensors, objects, arrays, strict=True):
                    if tensor.dtype.is_packed and tensor in written:
                        packed.put_cells(item, array)

        return run


INTERPRETER = InterpreterTarget()


def interpret(kernel: ir.Kernel, arrays: Sequence[Array], scalars: Scalars | None = None, silent: bool = False) -> None:
    """Run a kernel on one NumPy array for each of its tensors, with its scalar parameters by name.

    A packed memory's array holds the cells of `quantisation`.
    """
    with np.errstate(all="ignore"):
        for launch in kernel.launches:
            for _ in _Run(kernel, arrays, recording=False, silent=silent, followed=()).events(launch, scalars or {}):
                pass


def record(
    kernel: ir.Kernel,
    arrays: Sequence[Array],
    scalars: Scalars | None = None,
    silent: bool = False,
    followed: Collection[ir.Stmt] = (),
    limit: int | None = None,
) -> Trace:
    """Like `interpret`, but keep the events, with the very elements that each touched. `silent` drops prints.

    For the `followed` Maps, it also keeps which iteration touched which element. A launch with more steps than the
    `limit` raises TooManyEvents.
    """
    with np.errstate(all="ignore"):
        runs = (_Run(kernel, arrays, True, silent, followed).events(x, scalars or {}, limit) for x in kernel.launches)
        return Trace(kernel, tuple(map(list, runs)))


def watch(
    kernel: ir.Kernel, launch: ir.Launch, arrays: Sequence[Array], scalars: Scalars
) -> Iterator[tuple[Event, Callable[[BoxAccess], Array]]]:
    """Run one launch silently. With each event comes a function for the values that an access covers at that moment."""
    run = _Run(kernel, arrays, recording=True, silent=True, followed=())

    def values(core: Core, access: BoxAccess) -> Array:
        if access.elements is None:
            return _values(access.memory, run.view(access, core))
        return _values(access.memory, run.array(access.memory, core, access.block).flat[access.elements])

    for event in run.events(launch, scalars):
        yield event, partial(values, event.core)


def _poison(dtype: DType) -> Array:
    """What undefined memory holds: NaN, or a value too odd to pass for a result."""
    if isinstance(dtype, Format):
        return np.uint16(0xFF00 | 0x55 >> 8 - dtype.bits)
    if dtype.is_float:
        return arithmetic.typed(float("nan"), dtype)
    return arithmetic.typed(0x5A5A5A5A5A5A5A5A >> (64 - dtype.bits), dtype)


class _Run:
    """The memories of one launch. Transfers happen as late as they may, so that a missing wait shows."""

    def __init__(
        self, kernel: ir.Kernel, arrays: Sequence[Array], recording: bool, silent: bool, followed: Collection[ir.Stmt]
    ) -> None:
        self.kernel, self.recording, self.silent, self.followed = kernel, recording, silent, followed
        self.tensors = dict(zip(kernel.tensors, arrays, strict=True))
        self.locals: dict[tuple[object, ...], Array] = {}
        self.sources: dict[Event, Array] = {}  # of transfers in flight; these outlast a pop of their slot
        self.delivered: set[Event] = set()  # receives that one end has awaited and the other has not

    def events(self, launch: ir.Launch, scalars: Scalars, limit: int | None = None) -> Iterator[Event]:
        for event in stepping.steps(self.kernel, launch, scalars, limit, data=lambda thread: _ThreadData(self, thread)):
            if event.kind in ("copy", "send", "shared_load"):
                self.sources[event] = self.view(event.accesses[0], event.core)
            elif event.kind == "pop":
                ring = event.statement.ring
                self.locals.pop((ring, event.core, event.value % ring.depth), None)
            for start in event.completes:
                self.complete(start)
                self.sources.pop(start, None)
            yield event
        for start in self.sources:
            if start.kind == "copy":
                self.complete(start)

    def array(self, memory: ir.Memory, core: Core, block: int) -> Array:
        if isinstance(memory, ir.Tensor):
            return self.tensors[memory]
        key = (memory.ring, core, block % memory.ring.depth) if isinstance(memory, ir.Slot) else (memory, core)
        if key not in self.locals:
            self.locals[key] = np.full(memory.shape, _poison(memory.dtype))
        return self.locals[key]

    def view(self, access: BoxAccess, core: Core) -> Array:
        """The part of a box that lies inside its memory."""
        box = (slice(low, max(low, high)) for low, high in zip(*access.box(), strict=True))
        return self.array(access.memory, core, access.block)[(*box, ...)]

    def complete(self, start: Event) -> None:
        if start.kind in ("send", "receive"):
            for partner in start.partners:
                send, receive = (start, partner) if start.kind == "send" else (partner, start)
                if receive not in self.delivered:
                    self.write(receive.accesses[0], receive.core, self.sources[send])
                self.delivered ^= {receive}
            return
        source, destination = start.accesses
        block = self.sources[start]
        if block.shape != source.extents:
            dtype, given = source.memory.dtype, start.statement.pad
            pad = np.uint16(0) if dtype.is_packed else arithmetic.typed(given.value if given else 0, dtype)
            inside, block = block, np.full(source.extents, pad)
            block[_part(source, inside)] = inside
        for core in start.cores.members() if start.kind == "copy" and start.cores else [start.core]:
            self.write(destination, core, block)

    def write(self, access: BoxAccess, core: Core, block: Array) -> None:
        inside = self.view(access, core)
        inside[...] = block.reshape(access.extents)[_part(access, inside)]


def _part(access: BoxAccess, inside: Array) -> tuple[slice, ...]:
    """Where, in a box, the elements inside its memory are."""
    return tuple(slice(max(-at, 0), max(-at, 0) + size) for at, size in zip(access.origin, inside.shape, strict=True))


class _ThreadLanes(Lanes):
    def __init__(self, data: _ThreadData, values: Values, statement: ir.Stmt) -> None:
        super().__init__(data.thread, values, statement, data.touched if data.run.recording else None)
        self.memories, self.follows_iterations = data.run, statement in data.run.followed

    def array(self, memory: ir.Memory) -> Array:
        block = self.values[memory] if isinstance(memory, ir.Slot) else 0
        if isinstance(memory, ir.Slot) and block < 0:
            raise unbound(self.statement, self.thread, memory)
        return self.memories.array(memory, self.thread.core, block)

    def values_of(self, memory: ir.Memory, cells: Array) -> Array:
        return _values(memory, cells)

    def cells_of(self, s: ir.Store, indices: list[Array], value: Array) -> Array:
        if not isinstance(dtype := s.memory.dtype, Format):
            return value
        along = int(np.argmax(np.shape(indices[-1])))  # the Map's index that runs through the groups
        groups = np.moveaxis(np.broadcast_to(value, self.shape), along, -1)
        return np.moveaxis(quantisation.encode(groups, dtype), -1, along)


def _values(memory: ir.Memory, cells: Array) -> Array:
    return quantisation.decode(cells, memory.dtype) if isinstance(memory.dtype, Format) else cells


class _ThreadData:
    """What a thread's stream calls on for its arithmetic."""

    def __init__(self, run: _Run, thread: Thread) -> None:
        self.run, self.thread = run, thread
        self.touched: list[BoxAccess] = []

    def evaluate(self, node: ir.Expr, values: Values, statement: ir.Stmt) -> Any:
        return _scalar(_ThreadLanes(self, values, statement).evaluate(node), node.dtype)

    def execute(self, statement: ir.Stmt, values: Values) -> Any:
        lanes = _ThreadLanes(self, values, statement)
        if isinstance(statement, ir.Print):
            text = "".join(self._text(part, lanes) for part in statement.parts)
            if not self.run.silent:
                sys.stdout.write(text)
            return None
        lanes.run(statement)
        if isinstance(statement, ir.Atomic) and statement.old is not None:
            return _scalar(lanes.values[statement.old], statement.old.dtype)
        return None

    def _text(self, part: str | ir.Expr | ir.Region, lanes: _ThreadLanes) -> str:
        if isinstance(part, str):
            return part
        if not isinstance(part, ir.Region):
            return format_value(np.asarray(lanes.evaluate(part))[()])
        origin = tuple(int(lanes.evaluate(at)) for at in part.origin)
        block = lanes.values[part.memory] if isinstance(part.memory, ir.Slot) else -1
        access = BoxAccess(part.memory, "read", origin, part.extents, lanes.array(part.memory).shape, block)
        elements = self.run.view(access, self.thread.core)
        if elements.shape != part.extents:
            raise outside(lanes.statement, self.thread, access)
        if lanes.touched is not None:
            lanes.touched.append(access)
        return format_value(_values(part.memory, elements).reshape(part.shape))

    def compute(self, event: Event) -> None:
        s = event.statement
        wide = s.dst.dtype.widened
        sources = []
        for (region, _), access in zip(walk.regions(s)[:-1], event.accesses, strict=False):
            elements = _values(region.memory, self.run.view(access, event.core))
            transposed = list(region.axes) != sorted(region.axes)
            elements = elements.reshape(region.shape[::-1]).T if transposed else elements.reshape(region.shape)
            sources.append(arithmetic.cast(elements, region.dtype.computed, wide))
        if isinstance(s, ir.Matmul):
            result = sources[0] @ sources[1]
            result = result + sources[2] if s.accumulate else result
        elif isinstance(s, ir.Reduce):
            combine, start = arithmetic.UFUNCS[s.op], arithmetic.typed(identity(s.op, wide), wide)
            result = combine.reduce(sources[0], s.axis, wide.numpy, initial=start)
            result = combine(result, sources[1]) if s.accumulate else result
        else:
            source = np.flip(sources[0], s.axis) if s.reverse else sources[0]
            result = arithmetic.UFUNCS[s.op].accumulate(source, s.axis, wide.numpy)
            result = np.flip(result, s.axis) if s.reverse else result
        self.run.write(event.accesses[-1], event.core, np.asarray(arithmetic.cast(result, wide, s.dst.dtype)))


def _scalar(value: Array, dtype: DType) -> Any:
    return np.asarray(value)[()] if dtype.is_float else value.item()
