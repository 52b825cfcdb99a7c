"""Launching an operation's kernel on one device's shards of its ttnn tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from corelane.compat.ttnn import block_floats, capacity
from corelane.compat.ttnn.tensors import Tensor, on_device
from corelane.dataflow.errors import ArgumentError, CompileError, ProtocolError, warn
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.kernels.explicit import Kernel


def run_on_device(kernel: Kernel, args: Sequence[Any], kwargs: Mapping[str, Any], device: int) -> None:
    values = (*args, *kwargs.values())

    def call(function: Callable[..., Any], stand_ins: Mapping[int, Any]) -> Any:
        local = [stand_ins.get(id(x), own) for x, own in zip(values, on_device(values, device), strict=True)]
        return function(*local[: len(args)], **dict(zip(kwargs, local[len(args) :], strict=True)))

    narrow = {x: x.block_float for x in values if isinstance(x, Tensor) and x.block_float}
    packed = {id(x): block_floats.packed(x.shards[device], dtype) for x, dtype in narrow.items()}
    if packed:
        try:
            call(kernel.lower, packed)
        except (ArgumentError, CompileError, ProtocolError) as error:  # such as a copy into a buffer of bfloat16
            call(kernel.lower, packed := {})
            warn(
                f"this runs with its block floats in bfloat16, as no chip would: {error.message}",
                error.span or caller_span(),
            )
    if device == 0 and (resident := capacity.in_l1(values)):
        capacity.warn_if_full(resident, call(kernel.lower, packed).compiled)
    call(kernel, packed)
    for tensor, dtype in narrow.items():
        shard = tensor.shards[device]
        shard.copy_(block_floats.unpacked(packed.get(id(tensor)) or block_floats.packed(shard, dtype), shard))
