"""`corelane.to_device`: a tensor that stays in a target's own memory between calls."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from corelane.dataflow.errors import ArgumentError, Error
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.ir.sharding import Sharding
from corelane.runtime.driver.session import Settings
from corelane.runtime.memory.packed import Packed, in_main_memory, viewed, with_planes
from corelane.runtime.memory.shards import Shards
from corelane.runtime.memory.tensors import adopt, layout_of
from corelane.runtime.targets.registry import TARGETS


def to_device(tensor: Any, target: str | None = None) -> Any:
    """A copy of a tensor, or of Shards, in a target's memory. Kernels then take it where it lies.

    By default the target is the command line's. One that works in main memory gives a NumPy copy.
    """
    try:
        settings = Settings(target).resolved()
        chosen = TARGETS[settings.target or "host"]
        if target is not None and set(chosen.devices) - {"cpu"} and not chosen.has_memory:
            raise ArgumentError(
                f"{target} takes its own library's tensors", hint=f'Use torch\'s tensor.to("{target}").'
            )
        if isinstance(tensor, Shards):
            return Shards._of(tensor._sharding, _stored(settings, tensor._sharding, tensor._stacked))
        return _stored(settings, None, adopt(tensor))
    except Error as error:
        error.span = error.span or caller_span()
        raise


def _stored(settings: Settings, sharding: Sharding | None, tensor: Any) -> Any:
    target, dtype = TARGETS[settings.target or "host"], layout_of(tensor).dtype
    if dtype in target.formats and not settings.on_host:
        return viewed(target.store(with_planes(tensor, in_main_memory), sharding, settings.mesh_for(None)))
    if dtype.is_packed:
        return with_planes(
            tensor if isinstance(tensor, Packed) else Packed(tensor), partial(_stored, settings, sharding)
        )
    values = in_main_memory(tensor)
    if settings.on_host or not target.has_memory:
        return np.array(values, order="C")
    return target.store(values, sharding, settings.mesh_for(None))
