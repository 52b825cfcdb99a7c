"""A kernel's settings, and the session around a call: the defaults for those settings, and who hears of launches.

A session is dynamically scoped, by a context variable, so what one thread or task opens no other can see. Outside any,
`PROCESS` holds. It is the command line's, which must also reach the threads that a script or torch starts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from corelane.dataflow.machine.mesh import Mesh, find_mesh
from corelane.runtime.targets.registry import TARGETS


@dataclass(frozen=True)
class Settings:
    """How to compile a kernel. None leaves a choice to the session's defaults, and then to the tensors."""

    target: str | None = None
    mesh: str | Mesh | None = None
    check: bool | str | None = None
    options: Mapping[str, bool | int | str] = field(default_factory=dict)
    on_host: bool = False  # compile for the target, but let the host stand in for its device

    @cached_property
    def key(self) -> str:
        """Equal for equal settings, and quick to hash."""
        return repr(self)

    def resolved(self, device: str = "cpu") -> Settings:
        """With every choice made, for tensors on this device."""
        defaults = current_session().defaults
        target = self.target or defaults.target or TARGETS.for_device(device).name
        check = next(choice for choice in (self.check, defaults.check, True) if choice is not None)
        options = {**defaults.options, **self.options}
        mesh = self.mesh or defaults.mesh or (None if device == "cpu" else TARGETS[target].mesh_of(device))
        return Settings(target, mesh, check, options, defaults.on_host)

    def mesh_for(self, grid: tuple[int, int] | None) -> Mesh:
        if isinstance(self.mesh, Mesh):
            return self.mesh
        return find_mesh(self.mesh, grid) if self.mesh else TARGETS[self.target or "host"].default_mesh(grid)


@dataclass(slots=True)
class Session:
    defaults: Settings = field(default_factory=Settings)
    observers: Sequence[Callable[[Any], None]] = ()  # each is called with the `Invocation` before every launch
    warned: set[object] = field(default_factory=set)  # the topics of warnings that are given once


PROCESS = Session()
"""Only a command changes it, before its script starts."""

_current = ContextVar("session", default=PROCESS)
current_session = _current.get


@contextmanager
def session(**changes: Any) -> Iterator[None]:
    """The current session with some fields changed, for this thread or task alone."""
    token = _current.set(replace(current_session(), **changes))
    try:
        yield
    finally:
        _current.reset(token)
