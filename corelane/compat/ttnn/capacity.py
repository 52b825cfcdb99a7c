"""Whether the tensors that a memory configuration puts in L1 would fit there."""

from __future__ import annotations

import math
from collections.abc import Iterable

from corelane.compat.ttnn.devices import TILE_SIZE, BufferType
from corelane.compat.ttnn.tensors import Tensor, padded
from corelane.dataflow.errors import warn
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.ir.dtypes import as_dtype
from corelane.dataflow.passes.capacity import fullest_memory
from corelane.runtime.driver.pipeline import Compiled


def in_l1(values: Iterable[object]) -> list[Tensor]:
    return list(dict.fromkeys(x for x in values if isinstance(x, Tensor) and x.config.buffer_type is BufferType.L1))


def _bytes_a_core(tensor: Tensor, cores: int) -> int:
    dtype, spec = as_dtype(tensor.dtype), tensor.config.shard_spec
    if spec is not None:
        return dtype.nbytes(math.prod(padded(spec.shard_shape, tensor.layout)))
    pages = math.ceil(math.prod(tensor.padded_shape) / TILE_SIZE**2)  # which are dealt out to all the cores
    return dtype.nbytes(math.ceil(pages / cores) * TILE_SIZE**2)


def warn_if_full(tensors: Iterable[Tensor], compiled: Compiled) -> None:
    """ttnn gives a tensor one address on all cores, so tensors on different cores add up too."""
    mesh, usage = compiled.mesh, fullest_memory(compiled.kernel, compiled.mesh)
    nbytes = sum(_bytes_a_core(tensor, math.prod(mesh.grid)) for tensor in tensors)
    if usage and nbytes + usage.nbytes > usage.capacity:
        warn(
            f"`{compiled.kernel.name}` would not fit the chip: its tensors take {nbytes:,} bytes of L1 on a core and "
            f"its buffers and code {usage.nbytes:,}, and the {mesh.name} mesh has {usage.capacity:,}. "
            "Shard them over more cores, or leave some in DRAM.",
            caller_span(),
        )
