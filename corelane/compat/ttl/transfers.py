"""`ttl.copy`: between a block and a tensor's slice, or a block and a pipe."""

from __future__ import annotations

from corelane.compat.ttl.buffers import TensorArgument, TensorSlice, is_tiled
from corelane.compat.ttl.pipes import DstPipeIdentity, Pipe, PipeIdentity, SrcPipeIdentity, identity_of
from corelane.compat.ttnn import Tensor
from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError, ProtocolError
from corelane.dataflow.frontend.engine.blocks import SlotView
from corelane.dataflow.frontend.engine.builder import current
from corelane.dataflow.frontend.engine.merging import Handle
from corelane.dataflow.frontend.engine.values import as_index, describe
from corelane.dataflow.frontend.explicit import movement
from corelane.dataflow.ir import expressions as ex


class GroupTransfer(movement.Transfers):
    def wait_all(self) -> None:
        self.wait()


def copy(src: object, dst: object) -> Handle:
    incoming = isinstance(dst, SlotView)
    block, other = (dst, src) if incoming else (src, dst)
    if isinstance(other, TensorArgument):
        other = other[...]
    elif isinstance(other, Pipe):
        other = identity_of(other)
    if not isinstance(block, SlotView) or not isinstance(other, TensorSlice | PipeIdentity):
        raise CompileError(
            f"a copy joins a buffer's block to a tensor's slice or a pipe, not {describe(src)} to {describe(dst)}",
            hint="Pass the tensor as an argument of the operation." if isinstance(other, Tensor) else "",
        )
    if isinstance(other, PipeIdentity):
        return _through_pipe(block, other, incoming)
    if other.tiled != is_tiled(block):
        raise ProtocolError(f"one of `{other.tensor.name}` and `{block.slot.ring.name}` is tiled, and one row-major")
    return movement.copy(other, block) if incoming else movement.copy(block, other)


def _through_pipe(block: SlotView, pipe: PipeIdentity, incoming: bool) -> Handle:
    if isinstance(pipe, SrcPipeIdentity if incoming else DstPipeIdentity):
        raise ProtocolError("if_src() gives a pipe to copy into, and if_dst() one to copy from")
    region = ex.squeezed(block.region())
    handle = movement.new_handle("received" if incoming else "sent")
    if incoming:
        current().emit(ir.Receive(pipe.channel, region, ir.Cores(*map(as_index, pipe.route[:2])), handle.transfer))
    else:
        for cores in pipe.route.rectangles():
            current().emit(ir.Send(pipe.channel, region, ir.Cores(*map(as_index, cores)), handle.transfer))
    return handle
