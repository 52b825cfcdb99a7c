"""Launching an operation's kernel on one device's shards of its ttnn tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from corelane.compat.ttl import equal_writes
from corelane.compat.ttnn import block_floats, capacity
from corelane.compat.ttnn.tensors import Tensor, on_device
from corelane.dataflow.errors import ArgumentError, CompileError, DeviceError, ProtocolError, RaceError, warn
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.kernels.explicit import Kernel
from corelane.runtime.driver.pipeline import Compiled
from corelane.runtime.memory.tensors import is_torch


class Launcher:
    def __init__(self, make: Callable[..., Kernel]) -> None:
        self._make, self._kernel = make, make()
        self._races: dict[Compiled, RaceError] = {}  # of the kernels whose nodes may be writing equal values
        self._warned = False

    @cached_property
    def _comparing(self) -> Kernel:
        return self._make(compares=True)

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any], device: int) -> None:
        values = (*args, *kwargs.values())

        def call(function: Callable[..., Any], stand_ins: Mapping[int, Any]) -> Any:
            local = [stand_ins.get(id(x), own) for x, own in zip(values, on_device(values, device), strict=True)]
            return function(*local[: len(args)], **dict(zip(kwargs, local[len(args) :], strict=True)))

        narrow = {x: x.block_float for x in values if isinstance(x, Tensor) and x.block_float}
        packed = {id(x): block_floats.packed(x.shards[device], dtype) for x, dtype in narrow.items()}
        if packed:
            try:
                call(self._kernel.lower, packed)
            except (ArgumentError, CompileError, ProtocolError) as error:  # such as a copy into a buffer of bfloat16
                call(self._kernel.lower, packed := {})
                warn(
                    f"this runs with its block floats in bfloat16, as no chip would: {error.message}",
                    error.span or caller_span(),
                )
        if device == 0 and (resident := capacity.in_l1(values)):
            capacity.warn_if_full(resident, call(self._kernel.lower, packed).compiled)
        call(self._launch, packed)
        for tensor, dtype in narrow.items():
            shard = tensor.shards[device]
            shard.copy_(block_floats.unpacked(packed.get(id(tensor)) or block_floats.packed(shard, dtype), shard))

    def _launch(self, /, *args: Any, **kwargs: Any) -> None:
        """After a race, see whether it is only between equal writes. If not, the outputs are put back."""
        launch = self._kernel.lower(*args, **kwargs) if self._races else None
        if launch is None or launch.aliased or launch.compiled not in self._races:
            try:
                self._kernel(*args, **kwargs)
                return
            except RaceError as error:
                launch = self._kernel.lower(*args, **kwargs)
                is_repeatable = equal_writes.is_repeatable(*launch.compiled.kernel.launches)
                if launch.aliased or not launch.compiled.guard or not is_repeatable:
                    raise
                self._races[launch.compiled] = error
        race, compiled = self._races[launch.compiled], launch.compiled
        tensors = zip(compiled.kernel.tensors, launch.tensors, strict=True)
        before = [(x, x.clone()) for declared, x in tensors if declared in compiled.written and is_torch(x)]
        try:
            self._comparing(*args, **kwargs)
        except DeviceError as error:
            if equal_writes.UNEQUAL not in error.message:
                raise
            for tensor, old in before:
                tensor.copy_(old)
            raise race.with_traceback(None) from None
        if not self._warned:
            self._warned = True
            warn(
                "nodes write equal values to one tile. To see that they do, every call runs twice",
                race.span or caller_span(),
            )
