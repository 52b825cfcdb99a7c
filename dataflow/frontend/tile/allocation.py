"""A block's own memory: buffers and variables."""

from __future__ import annotations

from collections.abc import Sequence

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.tile import indices, types
from corelane.dataflow.frontend.tile.arrays import Array, Variable, spelled
from corelane.dataflow.frontend.tile.tracing import program
from corelane.dataflow.ir import dtypes

_SPACES = {f"shared.{space}": space for space in ("asram", "wsram", "rsram")}


def allocate(sizes: Sequence[ir.Expr], dtype: types.dtype, scope: str, name: str) -> Array:
    builder = program()
    if not builder.in_launch:
        raise CompileError("a buffer is allocated inside `with T.Kernel(...)`", hint="For a tensor, use T.empty.")
    shape = tuple(indices.constant(size, "a buffer's size") for size in sizes)
    if 0 in shape:
        raise CompileError(f"a buffer cannot be empty, and this one's shape is {spelled(sizes)}")
    return Array(ir.Buffer(name, dtype.stored, shape, _SPACES.get(scope), span=builder.span), sizes, dtype, scope)


def scratch(sizes: Sequence[ir.Expr], dtype: types.dtype, wish: str) -> Array:
    """A buffer that an operation needs for itself."""
    return allocate(sizes, dtype, "local", program().names.fresh(wish))


def alloc_shared(shape: object, dtype: object, scope: str = "shared.dyn") -> Array:
    """A buffer of this block. It starts undefined. Its scope changes no value, unless threads are told apart."""
    array = allocate(indices.sizes(shape), types.dtype(dtype), scope, program().fresh("buffer"))
    program().threads.is_local[array.memory] = scope in ("local", "local.var")
    return array


def alloc_fragment(shape: object, dtype: object, scope: str = "local.fragment") -> Array:
    return alloc_shared(shape, dtype, scope)


def alloc_local(shape: object, dtype: object, scope: str = "local") -> Array:
    return alloc_shared(shape, dtype, scope)


def alloc_var(dtype: object, *args: object, scope: str = "local.var", init: object = None) -> Variable:
    """A scalar that can be assigned to. It starts as `init`, or zero. A positional string is its scope."""
    values = [value for value in (*args, init) if value is not None and not isinstance(value, str)]
    if len(values) > 1:
        raise CompileError("a variable takes one initial value")
    builder = program()
    variable = Variable(ir.Var(builder.fresh("variable"), types.stored_as(dtype)))
    variable.store(values[0] if values else 0)
    builder.mutable.add(variable.var)
    if variable.dtype is dtypes.int64:
        builder.wide.add(variable.var)
    return variable
