"""The explicit language's buffers, copies, semaphores and channels."""

from __future__ import annotations

from typing import Any, Literal

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError, CompileError, ProtocolError
from corelane.dataflow.frontend.engine.blocks import SlotView, View
from corelane.dataflow.frontend.engine.builder import caller_span, current
from corelane.dataflow.frontend.engine.indexing import distance, slice_ends
from corelane.dataflow.frontend.engine.loops import Range
from corelane.dataflow.frontend.engine.merging import Handle
from corelane.dataflow.frontend.engine.values import Scalar, as_index, as_number, as_shape, as_size, describe
from corelane.dataflow.frontend.explicit.declarations import Declared, outline
from corelane.dataflow.frontend.explicit.tensors import TensorBlock, TensorView
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import groups, walk
from corelane.dataflow.ir.dtypes import DType, as_dtype
from corelane.dataflow.ir.sharding import HERE


class CircularBuffer(Declared[ir.Ring]):
    """A ring of `depth` blocks on every core, filled by one program and emptied by one."""

    def __init__(
        self, shape: object, dtype: object, depth: int = 2, *, space: str | None = None, name: str | None = None
    ) -> None:
        self.shape, self.dtype, self.depth = as_shape(shape), as_dtype(dtype), as_size(depth, "a buffer's depth")
        super().__init__("ring", name, lambda n, span: ir.Ring(n, self.dtype, self.shape, self.depth, space, span=span))

    def _acquire(self, reserved: bool) -> SlotView:
        builder = current()
        slot = ir.Slot(builder.fresh("slot"), self.node, span=builder.span)
        builder.emit(ir.Reserve(slot) if reserved else ir.Wait(slot))
        return SlotView(slot, reserved)

    def reserve(self) -> SlotView:
        """Wait for a free slot."""
        return self._acquire(True)

    def push(self) -> None:
        """Hand the oldest reserved slot to the consumer."""
        current().emit(ir.Push(self.node))

    def wait(self) -> SlotView:
        """Wait for the next block."""
        return self._acquire(False)

    def pop(self) -> None:
        """Free the oldest slot that was waited for."""
        current().emit(ir.Pop(self.node))

    def remote(self, number: object) -> View:
        """Where another core has the block of this number, for `copy(..., to=)` to write to. Nothing is reserved."""
        builder = current()
        slot = ir.Slot(builder.fresh("remote"), self.node, span=builder.span)
        outline().remote.add(slot)
        builder.emit(ir.Rebind(slot, ex.mod(as_index(number), self.depth)))
        whole = ex.whole(slot)
        return View(slot, whole.origin, whole.shape, whole.axes)


class Semaphore(Declared[ir.Semaphore]):
    """One counter on every core."""

    def __init__(self, initial: int = 0, *, name: str | None = None) -> None:
        start = as_number(initial)
        if not isinstance(start, int):
            raise CompileError(f"a semaphore starts at an integer constant, not {describe(initial)}", caller_span())
        super().__init__("semaphore", name, lambda n, span: ir.Semaphore(n, ex.wrapped(start), span=span))

    def _wait(self, test: Literal["eq", "ge"], value: object, reset: object) -> None:
        current().emit(ir.SemaphoreWait(self.node, test, as_index(value)))
        if reset is not None:
            self.set(reset)

    def wait(self, value: object, reset: object = None) -> None:
        """Wait until this core's counter equals `value`; then set it to `reset`, if given."""
        self._wait("eq", value, reset)

    def wait_at_least(self, value: object, reset: object = None) -> None:
        self._wait("ge", value, reset)

    def set(self, value: object, to: object = None) -> None:
        """Set the counter on the cores `to`, or on this one."""
        current().emit(ir.Signal(self.node, "set", as_index(value), None if to is None else as_cores(to)))

    def increment(self, amount: object = 1, to: object = None) -> None:
        current().emit(ir.Signal(self.node, "add", as_index(amount), None if to is None else as_cores(to)))


class Pipe(Declared[ir.Pipe]):
    """A channel between cores. A send waits for its receivers, so it needs no handshake."""

    def __init__(self, *, name: str | None = None) -> None:
        super().__init__("pipe", name, lambda n, span: ir.Pipe(n, span=span))

    def send(self, block: object, to: object) -> Handle:
        """Start sending to the cores `to`. If there are none, nothing happens."""
        handle = new_handle("sent")
        current().emit(ir.Send(self.node, _piped(block), as_cores(to), handle.transfer))
        return handle

    def receive(self, block: object, sender: object) -> Handle:
        """Start receiving the next block that the core `sender` sends here."""
        handle = new_handle("received")
        current().emit(ir.Receive(self.node, _piped(block), _one_core(sender), handle.transfer))
        return handle


class Transfers(Handle):
    """Copies to wait for together, such as those started in a loop."""

    def __init__(self) -> None:
        super().__init__(new_handle("transfers").transfer)

    def add(self, handle: object) -> None:
        if not isinstance(handle, Handle):
            raise CompileError(f"expected a copy in flight, not {describe(handle)}")
        current().unite(self.transfer, handle.transfer)


def new_handle(name: str) -> Handle:
    builder = current()
    return Handle(ir.Transfer(builder.fresh(name), span=builder.span))


def as_cores(value: object) -> ir.Cores:
    """`(row, column)`, where each is an integer, a range or a slice."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise CompileError(f"cores are named as (row, column), not {describe(value)}", hint="Either may be a range.")
    (row, rows), (column, columns) = map(_stretch, value, outline().grid)
    return ir.Cores(row, column, rows, columns)


def _stretch(value: object, size: int) -> tuple[ir.Expr, ir.Expr]:
    if isinstance(value, slice):
        start, stop = slice_ends(value, size)
        value = Range(Scalar(start), Scalar(stop), 1 if value.step is None else value.step)
    elif isinstance(value, range):
        value = Range(value.start, value.stop, value.step)
    if not isinstance(value, Range):
        return as_index(value), ex.ONE
    if value.step != ex.ONE:
        raise CompileError("a range of cores cannot have a step")
    length = distance(value.start, value.stop)
    return value.start, ex.maximum(ex.sub(value.stop, value.start) if length is None else length, 0)


def _one_core(value: object) -> ir.Cores:
    cores = as_cores(value)
    if cores != ir.Cores(cores.row, cores.column):
        raise CompileError("a sender is one core, not a range")
    return cores


def local_region(block: object) -> ir.Region:
    if not isinstance(block, View):
        raise CompileError(
            f"expected a slot or a part of one, not {describe(block)}",
            hint="A copy moves elements as they are. Store a computed block in a slot first.",
        )
    region = block.region()
    long = ex.squeezed(region).axes
    if block.repeats or list(long) != sorted(long):
        raise CompileError("a copy cannot transpose or broadcast", hint="Do that in the compute program.")
    return region if list(region.axes) == sorted(region.axes) else ex.squeezed(region)


def _piped(block: object) -> ir.Region:
    region = local_region(block)
    if isinstance(region.memory, ir.Tensor):
        hint = "Copy it through a slot, or let the other core copy from shard.on(core)."
        raise CompileError(f"a pipe does not reach into the shard of `{region.memory.name}`", hint=hint)
    return ex.squeezed(region)


def _matched(source: object, destination: object) -> tuple[ir.Region, ir.Region]:
    """The two ends of a copy, as regions of one shape."""
    in_tensor = [isinstance(end, TensorView | TensorBlock) for end in (source, destination)]
    if all(in_tensor):
        raise CompileError("a copy cannot go from tensor to tensor", hint="Copy through a slot.")
    local: Any = destination if in_tensor[0] else source
    local_region(local)
    src, dst = (
        end.region(local.shape) if isinstance(end, TensorView | TensorBlock) else local_region(end)
        for end in (source, destination)
    )
    source_name, destination_name = walk.storage(src.memory).name, walk.storage(dst.memory).name
    if src.dtype is not dst.dtype:
        raise (ArgumentError if any(in_tensor) else ProtocolError)(
            f"cannot copy {src.dtype} from `{source_name}` to `{destination_name}`, which holds {dst.dtype}",
            hint="A copy does not convert. Give both ends one dtype, and cast in the compute program.",
        )
    if src.shape != dst.shape:
        if ex.squeezed(src).shape != ex.squeezed(dst).shape:
            raise ProtocolError(
                f"cannot copy shape {src.shape} of `{source_name}` to shape {dst.shape} of `{destination_name}`"
            )
        src, dst = ex.squeezed(src), ex.squeezed(dst)
    return src, dst


def _pad(value: object, dtype: DType) -> ir.Const | None:
    number = as_number(value)
    if value is not None and number is None:
        raise CompileError(f"`pad` must be a constant number, not {describe(value)}")
    return None if number is None else ex.const(number, dtype.computed)


def copy(source: object, destination: object, *, pad: object = None, to: object = None) -> Handle:
    """Start a copy. With `to`, the data lands in the same place of the destination's ring on each of those cores."""
    src, dst = _matched(source, destination)
    if to is not None and (isinstance(src.memory, ir.Tensor) or not isinstance(dst.memory, ir.Slot)):
        raise CompileError("a copy to other cores goes from local memory to a slot", hint="See shared_load().")
    handle = new_handle("copy")
    current().emit(ir.Copy(src, dst, handle.transfer, _pad(pad, src.dtype), None if to is None else as_cores(to)))
    return handle


def shared_load(source: object, slot: object, across: object, *, pad: object = None, sender: object = None) -> None:
    """Load one block for a group of cores: "row", "column", "all", or a rectangle."""
    src, dst = _matched(source, slot)
    if not isinstance(src.memory, ir.Tensor) or not isinstance(dst.memory, ir.Slot):
        raise CompileError("a shared load goes from a tensor to a reserved slot")
    reader = None if sender is None else _one_core(sender)
    if not isinstance(across, str):
        group = as_cores(across)
    elif across in groups.SPANS:
        group = groups.group_of(HERE, groups.SPANS[across], outline().grid)
        reader = reader or groups.default_sender(across, outline().grid)
    else:
        raise CompileError(f'`across` is "row", "column", "all" or a rectangle of cores, not {across!r}')
    current().emit(ir.SharedLoad(src, dst, group, _pad(pad, src.dtype), reader))
