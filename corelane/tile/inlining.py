"""A kernel that is called on the tensors of another tile program, while that is traced."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from corelane.dataflow.frontend.engine.builder import is_library, tracing
from corelane.dataflow.frontend.tile import calls
from corelane.dataflow.frontend.tile.arrays import Array, Region
from corelane.dataflow.frontend.tile.tracing import program
from corelane.runtime.dispatch.tile import TileExecutable
from corelane.runtime.driver.session import Settings

_traced_for: ContextVar[tuple[Settings, str] | None] = ContextVar("traced_for", default=None)


@contextmanager
def traced_for(settings: Settings, device: str | None) -> Iterator[None]:
    """A kernel that is traced for another's sake runs where that does."""
    token = _traced_for.set((_traced_for.get() if tracing() else None) or (settings, device or "cpu"))
    try:
        yield
    finally:
        _traced_for.reset(token)


def destination() -> Settings:
    """Where the program that is being traced will run, as far as that is known. It then holds only for that device."""
    settings, device = _traced_for.get() or (Settings(), "cpu")
    program().signature.device = device
    return settings.resolved(device)


def is_inlined(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """On real tensors, it runs there and then."""
    return bool(tracing()) and any(isinstance(x, Array | Region | calls.Wrapper) for x in (*args, *kwargs.values()))


def stand_in(value: Any) -> Any:
    """What to compile for, in place of an argument."""
    tensor = calls.as_tensor(value)
    return value if tensor is None else calls.stand_in(tensor)


def inlined(kernel: TileExecutable, given: Mapping[str, Any], module: str) -> Any:
    """What the call returns. The kernel was written in `module`."""
    mapping = kernel.mapping if isinstance(kernel.mapping, Mapping) else None
    made = calls.inline(kernel.program, [*kernel.passed, *kernel.allocated], given, mapping, is_library(module))
    wrapper = next((value for value in given.values() if isinstance(value, calls.Wrapper)), None)
    results = {name: wrapper.of(tensor) if wrapper else tensor for name, tensor in made.items()}
    if kernel.returns is None or isinstance(kernel.returns, str):
        return kernel.returns and results[kernel.returns]
    return kernel.collect([results[name] for name in kernel.returns])
