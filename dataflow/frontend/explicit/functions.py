"""The explicit language's functions on the grid, on blocks and on single elements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError, ProtocolError
from corelane.dataflow.frontend.engine import blocks
from corelane.dataflow.frontend.engine.blocks import Block, Lazy, Product, View
from corelane.dataflow.frontend.engine.builder import STEP_LIMIT, caller_span, current, too_long
from corelane.dataflow.frontend.engine.indexing import parse_key
from corelane.dataflow.frontend.engine.loops import DistributedLoop, Parallel
from corelane.dataflow.frontend.engine.values import (
    Operand,
    Scalar,
    apply,
    as_axis,
    as_index,
    as_scalar,
    as_shape,
    atomic_operand,
    combine,
    converted,
    describe,
    kept,
    meeting_type,
    typed,
)
from corelane.dataflow.frontend.explicit import declarations
from corelane.dataflow.frontend.explicit.shards import LocalShard
from corelane.dataflow.frontend.explicit.tensors import TensorView
from corelane.dataflow.ir import dtypes, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import as_dtype
from corelane.dataflow.ir.operations import COMBINERS, OPERATIONS


def compute(function: Any = None) -> None:
    """Mark the program that does a core's arithmetic."""
    declarations.add_program(function, "compute")


def datamovement(function: Any = None) -> None:
    """Mark a program that starts copies and uses semaphores."""
    declarations.add_program(function, "datamovement")


def as_grid(value: object) -> tuple[int, int]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise CompileError(f"a grid is (rows, columns), not {value!r}", caller_span())
    rows, columns = as_shape(value)
    return rows, columns


def next_launch(grid: object = None) -> None:
    """End this launch. The buffers and programs declared next start once every core has finished it."""
    outline = declarations.declaring("next_launch()")
    outline.close_launch()
    outline.grid = outline.grid if grid is None else as_grid(grid)


def core() -> tuple[Scalar, Scalar]:
    """This core's row and column."""
    return Scalar(ir.CoreIndex(0)), Scalar(ir.CoreIndex(1))


def grid_shape() -> tuple[int, int]:
    return declarations.outline().grid


def cdiv(a: Any, b: Any) -> Any:
    """The ceiling of `a / b`."""
    is_data = isinstance(a, Block) or (isinstance(a, Scalar) and walk.find(a.expr, ir.Load))  # and so no affine index
    if isinstance(a, Scalar) and isinstance(b, int) and a.dtype is dtypes.int64 and not is_data:
        return Scalar(ex.cdiv(a.expr, b))
    quotient = a // b
    if isinstance(quotient, Operand) and (is_data or quotient.dtype.kind == "uint" or quotient.dtype.bits < 32):
        return quotient + (a % b != 0)  # `-a` may wrap
    return -(-a // b)


def distribute(shape: Any, block: Any) -> DistributedLoop:
    """This core's share of the blocks of a tensor or a shape, as indices for `block()`.

    The last two axes go over the grid's rows and columns; a single axis goes over all cores. Every core takes the same
    number of iterations, so some blocks may lie outside the tensor.
    """
    sizes = shape.shape if isinstance(shape, TensorView | LocalShard) else shape
    single = not isinstance(sizes, tuple | list)
    sizes, block = [sizes] if single else sizes, as_shape(block)
    if not 0 < len(block) <= len(sizes):
        raise CompileError(f"cannot cut {len(sizes)} dimensions into blocks of shape {block}", caller_span())
    padded = (1,) * (len(sizes) - len(block)) + block
    return DistributedLoop([ex.cdiv(as_index(n), b) for n, b in zip(sizes, padded, strict=True)], grid_shape(), single)


def parallel(*shape: object) -> Parallel:
    """Every index of a shape, for a loop whose iterations are independent and work on single elements."""
    return Parallel(shape)


def unroll(items: Iterable[Any]) -> tuple[Any, ...]:
    """Make a `for` repeat its body for each item, which the body then sees as a constant."""
    listed = tuple(islice(items, STEP_LIMIT + 1))
    if len(listed) > STEP_LIMIT:
        raise too_long()
    return listed


def empty(shape: object, dtype: object = dtypes.float32, *, space: str | None = None) -> View:
    """A scratch block whose values are undefined."""
    return blocks.allocate(as_shape(shape), as_dtype(dtype), "scratch", space)


def full(shape: object, value: object, dtype: object = None) -> Block:
    if dtype is not None and as_dtype(dtype).is_packed:
        return cast(full(shape, value), dtype)  # type: ignore[no-any-return]
    element = as_scalar(value, meeting_type([value]) if dtype is None else as_dtype(dtype))
    return kept(Lazy(as_shape(shape), element.dtype, lambda _: element))


def zeros(shape: object, dtype: object = dtypes.float32) -> Block:
    return full(shape, 0, dtype)


def iota(shape: object, axis: int = -1, dtype: object = dtypes.int32) -> Block:
    """A block in which every element is its own index along `axis`."""
    sizes, wanted = as_shape(shape), as_dtype(dtype)
    along = as_axis(axis, len(sizes), f"shape {sizes}")
    return kept(Lazy(sizes, wanted, lambda indices: ex.cast(indices[along], wanted)))


def cast(value: object, dtype: object) -> Any:
    """The value in another type. A block that has that type is given back itself, where `astype` would copy it."""
    if isinstance(value, Block) and as_dtype(dtype).is_packed:
        return value.astype(dtype)
    return kept(converted(value, as_dtype(dtype)))


def bitcast(value: object, dtype: object) -> Any:
    """The same bits as another type of the same width."""
    wanted = as_dtype(dtype)
    return combine(lambda element: ex.bitcast(element, wanted), converted(value, typed(value).dtype))


def _extreme(choose: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    if isinstance(a, Operand) or isinstance(b, Operand):
        return apply(choose.__name__, a, b)
    return b if b != b else choose(a, b)


def maximum(a: Any, b: Any) -> Any:
    return _extreme(max, a, b)


def minimum(a: Any, b: Any) -> Any:
    return _extreme(min, a, b)


def concatenate(arrays: Sequence[Block], axis: int = 0) -> View:
    """Blocks joined along an axis that they have, in the type in which they meet."""
    parts = list(arrays) if isinstance(arrays, list | tuple) else []
    if not parts or not all(isinstance(part, Block) for part in parts):
        given = ", ".join(map(describe, parts or [arrays]))
        raise CompileError(f"concatenate takes a list of blocks, not {given}")
    along = as_axis(axis, parts[0].ndim, describe(parts[0]))
    if len({(part.ndim, part.shape[:along], part.shape[along + 1 :]) for part in parts}) > 1:
        shapes = " and ".join(str(part.shape) for part in parts)
        raise CompileError(f"blocks of shapes {shapes} differ along another axis than {along}")
    shape = (*parts[0].shape[:along], sum(part.shape[along] for part in parts), *parts[0].shape[along + 1 :])
    joined, start = blocks.allocate(shape, meeting_type(parts), "joined"), 0
    for part in parts:
        joined[(*[slice(None)] * along, slice(start, start := start + part.shape[along]))] = part
    return joined


def _destination(out: object, shape: tuple[int, ...], *sources: View) -> View:
    if not isinstance(out, View) or out.region().shape != out.shape:
        raise CompileError(f"`out` must be a slot, a scratch block or a slice of one, not {describe(out)}")
    if out.memory.dtype.is_packed:
        raise CompileError(f"`out` cannot be packed, as {out.memory.dtype} is", hint="Store the result in it instead.")
    if out.shape != shape:
        raise ProtocolError(f"the result has shape {shape}, and `out` has {out.shape}")
    if list(out.region().axes) != sorted(out.region().axes):
        raise CompileError("`out` cannot be a transposed view")
    if any(blocks.may_alias(out.memory, source.memory) for source in sources):
        raise CompileError("`out` shares memory with an operand")
    return out


def matmul(a: object, b: object, *, out: object = None, accumulate: bool = False, tf32: bool = False) -> Block:
    """`a @ b`. With `out`, it is computed in that block's type, and added to it if `accumulate`."""
    product = Product(a, b, tf32)
    if out is None:
        if accumulate:
            raise CompileError("`accumulate` needs `out`")
        return kept(product)
    result = _destination(out, product.shape, product.a, product.b)
    if result.dtype is dtypes.bool_:
        raise CompileError("a matmul's result cannot be bool")
    blocks.emit_matmul(result, product.a, product.b, accumulate, tf32)
    return result


def _combining(op: str, block: object, axis: int, out: object) -> tuple[View, int, dtypes.DType]:
    if not isinstance(block, Block):
        raise CompileError(f"expected a block, not {describe(block)}")
    axis = as_axis(axis, block.ndim, describe(block))
    dtype = out.dtype if isinstance(out, View) else block.dtype.widened
    if op not in COMBINERS or not OPERATIONS[op].accepts(dtype):
        raise CompileError(f"{op!r} cannot combine {dtype}", hint=f"The operations are {', '.join(COMBINERS)}.")
    return block.stored().plain(), axis, dtype


def reduce(op: str, block: object, axis: int, *, out: object = None, accumulate: bool = False) -> View:
    """Combine along one axis with the operation named `op`. With `accumulate`, `out`'s old values take part."""
    source, axis, dtype = _combining(op, block, axis, out)
    if accumulate and out is None:
        raise CompileError("`accumulate` needs `out`")
    shape = source.shape[:axis] + source.shape[axis + 1 :]
    result = blocks.allocate(shape, dtype, op) if out is None else _destination(out, shape, source)
    current().emit(ir.Reduce(op, result.region(), source.region(), axis, accumulate))
    return result


def scan(op: str, block: object, axis: int, *, out: object = None, reverse: bool = False) -> View:
    """The running combination along one axis. `out` may be `block` itself."""
    source, axis, dtype = _combining(op, block, axis, out)
    others = [] if isinstance(out, View) and out.region() == source.region() else [source]
    result = blocks.allocate(source.shape, dtype, op) if out is None else _destination(out, source.shape, *others)
    current().emit(ir.Scan(op, result.region(), source.region(), axis, reverse))
    return result


def atomic(op: Any, target: object, index: object, value: object) -> Scalar:
    """Combine `value` into `target[index]` in one indivisible step, and give the old value."""
    if isinstance(target, TensorView):
        memory: ir.Memory = target.tensor
        cell = target.locate(index)
    elif isinstance(target, View) and not (element := target.picked(parse_key(index, target.shape))).shape:
        memory, cell = target.memory, element.origin
    else:
        raise CompileError("an atomic acts on one element of a tensor or a block")
    if memory.dtype.is_packed:
        raise CompileError(f"there are no atomics on {memory.dtype}, whose elements share bytes")
    names = ("add", "min", "max", "fmin", "fmax", "and", "or", "xor", "exchange")
    if op not in names or (op != "exchange" and not OPERATIONS[op].accepts(memory.dtype)):
        raise CompileError(f"there is no atomic {op!r} on {memory.dtype}", hint=f"The atomics are {', '.join(names)}.")
    old = ir.Var(current().fresh("old"), memory.dtype)
    current().emit(ir.Atomic(op, memory, cell, atomic_operand(op, value, memory.dtype), old))
    return Scalar(old)
