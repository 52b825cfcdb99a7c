"""What a target offers the pipeline, and the table of targets."""

from __future__ import annotations

import importlib
import struct
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol, TypeAlias, cast

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.machine.mesh import Mesh
from corelane.runtime.cache import Artifact

Executable: TypeAlias = Callable[[Sequence[int], Sequence[int | float], Sequence[Any]], None]
"""Runs a kernel, given its tensors' addresses, its scalars' values, and the caller's objects for those tensors."""

Direct: TypeAlias = Callable[[Sequence[int], Sequence[int | float]], None]
"""Runs a kernel, given only addresses and scalars."""


class Native(ABC):
    """An executable whose code may reach the tensors where they lie."""

    @abstractmethod
    def direct(self, tensors: Sequence[Any]) -> Direct | None:
        """The quickest way to run on tensors of the same classes and device as these, if it needs no more of them."""


def packer(kernel: ir.Kernel) -> Callable[..., bytes]:
    """Packs a launch's addresses and then its scalars, each into eight bytes."""
    codes = ("d" if var.dtype.is_float else "q" if var.dtype.kind == "int" else "Q" for var in kernel.scalars)
    return struct.Struct("Q" * len(kernel.tensors) + "".join(codes)).pack


@dataclass(frozen=True)
class Job:
    """All that shapes a kernel's code."""

    kernel: ir.Kernel
    mesh: Mesh
    aliased: frozenset[str] = frozenset()  # tensors that share memory with another one, either being written
    options: Mapping[str, bool | int | str] = field(default_factory=dict)  # each target reads the keys it knows


class Target(Protocol):
    """A module with these functions."""

    def default_mesh(self, grid: tuple[int, int] | None) -> Mesh:
        """The mesh for a kernel that names none. `grid` is the kernel's, if it names one."""

    def fingerprint(self) -> str:
        """What shapes the code besides the job, such as the processor's features."""

    def build(self, job: Job, listings: bool) -> Artifact:
        """Compile, without needing a device. `listings` adds files that are only for people to read."""

    def load(self, job: Job, artifact: Artifact) -> Executable: ...


TARGETS = {
    "cuda": "corelane.runtime.targets.cuda",
    "host": "corelane.runtime.targets.host",
    "interpreter": "corelane.runtime.targets.interpreter",
    "wormhole": "corelane.runtime.targets.tensix",
}

OPTIONS = ("threads", "cpu", "gpu", "timeout", "fidelity")
"""The settings that a kernel may pass on to a target."""


@cache
def get_target(name: str) -> Target:
    if name not in TARGETS:
        raise ArgumentError(f"unknown target {name!r}", hint=f"Use one of {', '.join(TARGETS)}.")
    return cast(Target, importlib.import_module(TARGETS[name]))


def synchronize() -> None:
    """Wait for the kernels that run on GPUs, and raise the error of one that failed. Other targets never lag."""
    if devices := sys.modules.get(f"{TARGETS['cuda']}.devices"):
        devices.synchronize()
