"""Repeating the one launch that an operation comes down to, without the views and choices that lead to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from corelane.runtime.dispatch.shortcuts import MISSED, FlatLaunch, RecordedCall, Shortcut
from corelane.runtime.driver.pipeline import Invocation
from corelane.runtime.driver.session import session
from corelane.runtime.memory.allocation import numpy_allocator, torch_allocator
from corelane.runtime.memory.tensors import NUMPY, is_torch, layout_of
from corelane.runtime.targets.registry import packer

_NO_KEYWORDS: Mapping[str, Any] = MappingProxyType({})


class Replayer:
    """Runs a function whose steps depend only on its tensors' layouts and its other arguments' values."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._shortcut = function, Shortcut()

    def run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any] = _NO_KEYWORDS) -> Any:
        result = self._shortcut.attempt(args, kwargs)
        if result is not MISSED:
            return result
        return self._record(args, kwargs) if self._shortcut.is_due() else self._function(*args, **kwargs)

    def _record(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        seen: list[Invocation] = []
        with session(observers=[seen.append]):  # there are no others, or it would not be due
            result = self._function(*args, **kwargs)
        values, function, count = (*args, *kwargs.values()), self._function, len(args)
        keywords = {name: n for n, name in enumerate(kwargs, count)}

        def general(values: tuple[Any, ...]) -> Any:
            return function(*values[:count], **{name: values[n] for name, n in keywords.items()})

        if len(seen) == 1 and (launch := _launch(seen[0], values, result)):
            tensors = [n for n, value in enumerate(values) if _addresser(value)]
            self._shortcut.learn(RecordedCall(values, tensors, (), count, keywords), general, launch)
        return result


def _addresser(value: Any) -> Callable[[Any], int] | None:
    return type(value).data_ptr if is_torch(value) else NUMPY.address if type(value) is np.ndarray else None


def _launch(seen: Invocation, inputs: Sequence[Any], result: Any) -> FlatLaunch | None:
    """The launch, if each of its tensors starts where just one input does, or is the result or a temporary.

    A copy of an input is none of those.
    """
    tensors = seen.compiled.kernel.tensors
    fresh = [result, *(value for tensor, value in zip(tensors, seen.tensors, strict=True) if tensor.temporary)]
    addressers = [_addresser(value) for value in (*inputs, *fresh)]
    starts = [address and address(value) for address, value in zip(addressers, (*inputs, *fresh), strict=True)]
    if not all(address and starts.count(address) == 1 for address in seen.addresses):
        return None
    places, compiled = [starts.index(address) for address in seen.addresses], seen.compiled
    written = [n for n, tensor in enumerate(tensors) if tensor in compiled.written and not tensor.temporary]
    if [places[n] for n in written] != [len(inputs)] or compiled.planes.memories:
        return None
    if layout_of(result).reach != layout_of(seen.tensors[written[0]]).reach:
        return None
    if any(start is not None and n not in places for n, start in enumerate(starts)):
        return None  # a tensor that the launch does not take may have been read for a constant
    run, pack = compiled.direct(seen.tensors), packer(compiled.kernel).pack
    addresses = [address for n in places if (address := addressers[n])]
    allocators = [(torch_allocator if is_torch(value) else numpy_allocator)(layout_of(value)) for value in fresh]
    return run and FlatLaunch(run, pack, places, addresses, seen.scalars, (), allocators, len(inputs))
