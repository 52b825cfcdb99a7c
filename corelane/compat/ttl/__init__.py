"""TT-Lang's current dialect, imported as `ttl`. docs/ttlang.md gives its rules."""

from corelane.compat.ttl import block, math
from corelane.compat.ttl.buffers import TILE_SHAPE, DataflowBuffer, make_dataflow_buffer_like
from corelane.compat.ttl.nodes import Semaphore, grid_size, node
from corelane.compat.ttl.operations import compute, datamovement, operation, signpost
from corelane.compat.ttl.pipes import DstPipeIdentity, Pipe, PipeNet, SrcPipeIdentity
from corelane.compat.ttl.transfers import GroupTransfer, copy
from corelane.compat.ttnn import ROW_MAJOR_LAYOUT, TILE_LAYOUT

__all__ = [
    "ROW_MAJOR_LAYOUT",
    "TILE_LAYOUT",
    "TILE_SHAPE",
    "DataflowBuffer",
    "DstPipeIdentity",
    "GroupTransfer",
    "Pipe",
    "PipeNet",
    "Semaphore",
    "SrcPipeIdentity",
    "block",
    "compute",
    "copy",
    "datamovement",
    "grid_size",
    "make_dataflow_buffer_like",
    "math",
    "node",
    "operation",
    "signpost",
]
