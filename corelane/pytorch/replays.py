"""Repeating the one launch that an operation comes down to, without the views and choices that lead to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from corelane.runtime.dispatch.shortcuts import MISSED, FlatLaunch, RecordedCall, Shortcut
from corelane.runtime.driver.pipeline import Invocation
from corelane.runtime.driver.session import session
from corelane.runtime.memory.allocation import torch_allocator
from corelane.runtime.memory.tensors import layout_of
from corelane.runtime.targets.registry import packer


class Replayer:
    """Runs a function whose steps depend only on its tensors' layouts and its other inputs' values."""

    def __init__(self, function: Callable[[tuple[Any, ...]], Tensor]) -> None:
        self._function, self._shortcut = function, Shortcut()

    def run(self, inputs: tuple[Any, ...]) -> Tensor:
        result: Tensor = self._shortcut.attempt(inputs, {})
        if result is not MISSED:
            return result
        return self._record(inputs) if self._shortcut.is_due() else self._function(inputs)

    def _record(self, inputs: tuple[Any, ...]) -> Tensor:
        seen: list[Invocation] = []
        with session(observers=[seen.append]):  # there are no others, or it would not be due
            result = self._function(inputs)
        if len(seen) == 1 and (launch := _launch(seen[0], inputs, result)):
            tensors = [n for n, value in enumerate(inputs) if isinstance(value, Tensor)]
            self._shortcut.learn(RecordedCall(inputs, tensors, (), len(inputs), {}), self._function, launch)
        return result


def _launch(seen: Invocation, inputs: Sequence[Any], result: Tensor) -> FlatLaunch | None:
    """The launch, if each of its tensors starts where just one input does, or else is the result. No copy does."""
    starts = [value.data_ptr() if isinstance(value, Tensor) else None for value in (*inputs, result)]
    if not all(address and starts.count(address) == 1 for address in seen.addresses):
        return None
    places, compiled, layout = [starts.index(address) for address in seen.addresses], seen.compiled, layout_of(result)
    written = [n for n, tensor in zip(places, compiled.kernel.tensors, strict=True) if tensor in compiled.written]
    if written != [len(inputs)] or layout.reach[1] != result.untyped_storage().nbytes():
        return None
    if any(start is not None and n not in places for n, start in enumerate(starts)):
        return None  # a tensor that the launch does not take may have been read for a constant
    run, pack = compiled.direct(seen.tensors), packer(compiled.kernel).pack
    addresses = [Tensor.data_ptr] * len(places)
    return run and FlatLaunch(run, pack, places, addresses, seen.scalars, (), [torch_allocator(layout)], len(inputs))
