"""TT-Lang, imported as `ttl`, with the spellings of each version since February 2026. docs/ttlang.md has its rules."""

from corelane.compat import gaps
from corelane.compat.ttl import block, math, paths
from corelane.compat.ttl.block import raw_element_read, raw_element_write, read_index
from corelane.compat.ttl.buffers import TILE_SHAPE, DataflowBuffer, make_dataflow_buffer_like, make_dfb
from corelane.compat.ttl.math import (
    abs,
    acos,
    add,
    asin,
    atan,
    ceil,
    cos,
    div,
    eq,
    exp,
    exp2,
    expm1,
    floor,
    frac,
    gelu,
    gt,
    hardsigmoid,
    log,
    lt,
    matmul,
    max,
    min,
    mul,
    ne,
    neg,
    power,
    recip,
    relu,
    rsqrt,
    sigmoid,
    sign,
    signbit,
    silu,
    sin,
    softsign,
    sqrt,
    square,
    sub,
    tan,
    tanh,
    transpose,
    trunc,
    typecast,
)
from corelane.compat.ttl.nodes import Semaphore, grid_size, node
from corelane.compat.ttl.operations import KernelKind, Program, compute, datamovement, operation, signpost
from corelane.compat.ttl.operations import ThreadName as Kernel
from corelane.compat.ttl.pipes import DstPipeIdentity, Pipe, PipeNet, SrcPipeIdentity
from corelane.compat.ttl.transfers import GroupTransfer, copy
from corelane.compat.ttnn import ROW_MAJOR_LAYOUT, TILE_LAYOUT
from corelane.dataflow.frontend.engine.blocks import Block as TensorBlock
from corelane.dataflow.frontend.engine.merging import Handle as CopyTransferHandler

__version__ = "1.1.6"  # the release whose spelling this follows
kernel = atom = operation
CircularBuffer = DFB = DataflowBuffer
core, make_circular_buffer_like = node, make_dataflow_buffer_like
broadcast, fill, reduce_max, reduce_sum = math.broadcast, math.fill, math.reduce_max, math.reduce_sum
element_read, element_write, where = raw_element_read, raw_element_write, math.where
Block, ReceiveRequest = TensorBlock, CopyTransferHandler

__all__ = [  # noqa: RUF022
    "CircularBuffer", "CopyTransferHandler", "DFB", "DataflowBuffer", "DstPipeIdentity", "GroupTransfer", "Pipe",
    "PipeNet", "Program", "ROW_MAJOR_LAYOUT", "Semaphore", "SrcPipeIdentity", "TILE_LAYOUT", "TILE_SHAPE",
    "TensorBlock", "abs", "acos", "add", "asin", "atan", "atom", "block", "ceil", "compute", "copy", "core", "cos",
    "datamovement", "div", "element_read", "element_write", "eq", "exp", "exp2", "expm1", "floor", "frac", "gelu",
    "grid_size", "gt", "hardsigmoid", "kernel", "log", "lt", "make_circular_buffer_like", "make_dataflow_buffer_like",
    "make_dfb", "math", "matmul", "max", "min", "mul", "ne", "neg", "node", "operation", "raw_element_read",
    "raw_element_write", "recip", "relu", "rsqrt", "sigmoid", "sign", "signbit", "signpost", "silu", "sin", "softsign",
    "sqrt", "square", "sub", "tan", "tanh", "transpose", "trunc", "typecast",
    "broadcast", "fill", "reduce_max", "reduce_sum", "power", "read_index", "where",
    "Block", "Kernel", "KernelKind", "ReceiveRequest",
]  # fmt: skip

_INSTEAD = {
    "extern|raw_addr|dfb_(id|descriptor)|DFB(Effect|Access)|Runtime": "It is for C++. Use ttl.math and ttl.copy.",
    "backed|SRAM": "Make the buffer with ttl.make_dataflow_buffer_like, and fill it with ttl.copy.",
    "reset|Reset|econfigur|[aA]llocation": "Give each use a buffer of its own, from ttl.make_dfb.",
    "wait_any|Ready": "The order would depend on timing. Wait for each copy in turn, with its wait().",
    "Device|Domain|Transfer|Fabric": "A pipe stays on one device. Between devices use ttnn.all_gather or all_reduce.",
    "CompilerOptions": "ttl.operation takes `options` as text, which changes nothing here.",
}

gaps.check_calls(globals(), [name for name in __all__ if name.startswith("make_")])
gaps.check_calls(globals(), ("operation", "kernel", "atom", "compute", "datamovement", "grid_size", "Pipe", "PipeNet"))
gaps.check_calls(globals(), ("DataflowBuffer", "GroupTransfer", "Kernel", "Semaphore", "node", "signpost"))
__getattr__ = gaps.absent(__name__, instead=_INSTEAD)
paths.add(__name__, {name: globals()[name] for name in __all__})
