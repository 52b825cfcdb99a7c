"""Launching a kernel on NumPy arrays of a 4-bit type, which have a whole byte for each element."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from corelane.dataflow.errors import ArgumentError
from corelane.runtime.dispatch.arguments import Launcher, check_output
from corelane.runtime.driver.pipeline import Compiled, Invocation
from corelane.runtime.memory.packed import Packed
from corelane.runtime.memory.tensors import layout_of


def needs_packing(tensor: object) -> bool:
    return isinstance(tensor, np.ndarray) and layout_of(tensor).dtype.is_packed


class PackingLauncher(Launcher):
    """Packs a copy of each such array for every launch, and unpacks those that the kernel writes."""

    def __init__(self, compiled: Compiled, make: Callable[[Sequence[Any]], Launcher]) -> None:
        self.compiled, self._make = compiled, make
        self._inner: Launcher | None = None

    def run(self, tensors: Sequence[Any], values: Sequence[Any], dry: bool) -> Invocation | None:
        copies = {id(tensor): Packed(tensor) for tensor in tensors if needs_packing(tensor)}
        named = zip(self.compiled.kernel.tensors, tensors, strict=True)
        written = {wanted.name: tensor for wanted, tensor in named if wanted in self.compiled.written}
        arrays = [tensor for tensor in tensors if isinstance(tensor, np.ndarray)]
        for name, tensor in written.items():
            if id(tensor) in copies:
                check_output(name, layout_of(tensor)._replace(strides=tensor.strides))
                if any(other is not tensor and np.shares_memory(other, tensor) for other in arrays):
                    raise ArgumentError(f"`{name}` overlaps another argument, and is packed", hint="Pass a copy.")
        arguments = [copies.get(id(tensor), tensor) for tensor in tensors]
        self._inner = self._inner or self._make(arguments)
        launch = self._inner.run(arguments, values, dry)
        for tensor in () if dry else written.values():
            if id(tensor) in copies:
                tensor[...] = copies[id(tensor)].unpack()
        return launch

    def flattened(self, tensors: Sequence[int], scalars: Sequence[object], count: int) -> None:
        return None
