"""What a target offers the pipeline, and the registry of targets."""

from __future__ import annotations

import pkgutil
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.ir.dtypes import DType
from corelane.dataflow.ir.sharding import Sharding
from corelane.dataflow.machine.mesh import Mesh, generic_mesh
from corelane.runtime.cache import Artifact
from corelane.runtime.memory.resident import DeviceTensor
from corelane.runtime.targets.tiling import Tiling

if TYPE_CHECKING:
    from corelane.dataflow.timing.code import BackEnd

Executable: TypeAlias = Callable[[Sequence[int], Sequence[int | float], Sequence[Any]], None]
"""Runs a kernel, given its tensors' addresses, its scalars' values, and the caller's objects for those tensors."""

Options: TypeAlias = Mapping[str, bool | int | str]

Direct: TypeAlias = Callable[[bytes], None]
"""Runs a kernel, given only its addresses and scalars as `packer` packs them."""


class NativeExecutable(ABC):
    """An executable whose code may reach the tensors where they lie."""

    @abstractmethod
    def direct(self, tensors: Sequence[Any]) -> Direct | None:
        """The quickest way to run on tensors of the same classes and device as these, if it needs no more of them."""


def packer(kernel: ir.Kernel) -> struct.Struct:
    """Packs a launch's addresses and then its scalars, each into eight bytes."""
    codes = ("d" if var.dtype.is_float else "q" if var.dtype.kind == "int" else "Q" for var in kernel.scalars)
    return struct.Struct("Q" * len(kernel.tensors) + "".join(codes))


@dataclass(frozen=True)
class Job:
    """All that shapes a kernel's code."""

    kernel: ir.Kernel
    mesh: Mesh
    aliased: frozenset[str] = frozenset()  # tensors that share memory with another one, either being written
    options: Options = field(default_factory=dict)  # each target reads the keys it knows
    homes: Any = None  # what the target's `homes` gave
    prepare: Callable[[], ir.Kernel] | None = None  # if `kernel` has yet to go through PREPARE, gives what comes of it

    def prepared(self) -> Job:
        return replace(self, kernel=self.prepare(), prepare=None) if self.prepare else self


class Target(ABC):
    """What executes kernels. It is made to be asked for its properties too, so only its methods import a back end."""

    name: str
    options: Sequence[str] = ()  # the settings that a kernel may pass on to it
    devices: Sequence[str] = ()  # the kinds of device whose tensors choose it. Every target reaches the CPU's
    has_clock = True  # whether timing a launch says how fast the kernel is; if not, the tuner asks the timing model
    has_memory = False  # whether `store` can keep tensors on its device. A call may then mix those with the CPU's
    has_shards = False  # whether it computes on a shard where that lies. `stage_shards` serves the others
    counts_memory = False  # whether it lays out local memory as the chip does, and refuses what does not fit
    loads_unprepared = False  # whether `load` can do with a job that is not `prepared`
    tiling = Tiling()
    formats: Collection[DType] = ()  # the storage formats that it can `store` whole

    def default_mesh(self, grid: tuple[int, int] | None) -> Mesh:
        """The mesh for a kernel that names none. `grid` is the kernel's, if it names one."""
        return generic_mesh(grid)

    def mesh_of(self, device: str) -> Mesh | None:
        """The mesh for a kernel that names none, if its tensors' device decides that."""
        return None

    def default_device(self) -> str | None:
        """Where tensors go when no argument says, if not in main memory."""
        return None

    def device_name(self) -> str:
        """What would run a kernel, for a bug report. It may raise an error if there is nothing."""
        return self.name

    def fingerprint(self) -> str:
        """What shapes the code besides the job, such as the processor's features."""
        return ""

    def keeps_packed(self, kernel: ir.Kernel, options: Options) -> Collection[ir.Tensor | ir.Ring | ir.Buffer]:
        """The packed memories that its code can hold as they are. `unpack_formats` makes the others planes of bytes."""
        return ()

    def store(self, values: Any, sharding: Sharding | None, mesh: Mesh) -> DeviceTensor:
        """A copy of a NumPy array on its device. With a `sharding`, the array holds the stacked shards."""
        raise ArgumentError(f"the {self.name} target has no memory of its own")

    def homes(self, tensors: Sequence[Any]) -> Hashable:
        """How a launch's tensors lie on its device, if that shapes the code."""
        return None

    def product_parts(self, x: ir.Region, weights: ir.Region) -> int:
        """Into how many parts it cuts `x @ weights.T` as a `PlaneProduct`; 0 if it has no such statement for them."""
        return 0

    def describes(self, mesh: Mesh) -> bool:
        """Whether a mesh is of the chip that it compiles for."""
        return False

    def planned(self, job: Job) -> ir.Kernel:
        """The kernel with the buffers that its back end would add."""
        return job.kernel

    def prices(self, mesh: Mesh) -> BackEnd | None:
        """What tells the timing model of its code, if a mesh has the very cores that it compiles for."""
        return None

    def build(self, job: Job, listings: bool) -> Artifact:
        """Compile, without needing a device. `listings` adds files that are only for people to read."""
        return Artifact({})

    @abstractmethod
    def load(self, job: Job, artifact: Artifact) -> Executable: ...

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the launches that have not finished, and raise the error of one that failed."""


class Registry:
    """Targets by name. One that is given as "module:attribute" is imported when it is first needed.

    Other packages name theirs in the entry points `corelane.targets`, which are read only if those here do not serve.
    """

    def __init__(self, **targets: Target | str) -> None:
        self._targets = targets

    def register(self, target: Target) -> None:
        if self._targets.setdefault(target.name, target) is not target:
            raise ArgumentError(f"there is already a target {target.name!r}")

    def __iter__(self) -> Iterator[str]:
        yield from (known := list(self._targets))
        from importlib.metadata import entry_points

        for entry in entry_points(group="corelane.targets"):
            self._targets.setdefault(entry.name, entry.value)
        yield from [name for name in list(self._targets) if name not in known]

    def __getitem__(self, name: str) -> Target:
        if name not in self._targets and name not in self:
            raise ArgumentError(f"unknown target {name!r}", hint=f"Use one of {', '.join(sorted(self))}.")
        if not isinstance(place := self._targets[name], str):
            return place
        try:
            target = pkgutil.resolve_name(place)
        except (ImportError, AttributeError) as error:
            raise ArgumentError(f"the target {name!r} cannot be loaded from {place}: {error}") from error
        if not isinstance(target, Target) or target.name != name:
            raise ArgumentError(f"{place} is not a Target with the name {name!r}")
        self._targets[name] = target
        return target

    def options(self) -> Iterator[str]:
        """Those of all the targets, since a kernel may be given settings for several."""
        return (option for name in self for option in self[name].options)

    def for_device(self, device: str) -> Target:
        """The target that tensors on this device choose. If there is none, the host is left to refuse them."""
        return next((self[name] for name in self if device.partition(":")[0] in self[name].devices), self["host"])

    def default_device(self) -> str | None:
        """The first that a target offers."""
        return next(filter(None, (self[name].default_device() for name in list(self._targets))), None)

    def loaded(self) -> list[Target]:
        return [target for target in list(self._targets.values()) if isinstance(target, Target)]


TARGETS = Registry(
    host="corelane.runtime.targets.host:HOST",
    cuda="corelane.runtime.targets.cuda:CUDA",
    wormhole="corelane.runtime.targets.tensix:WORMHOLE",
    blackhole="corelane.runtime.targets.tensix:BLACKHOLE",
    interpreter="corelane.runtime.targets.interpreter:INTERPRETER",
)


def synchronize() -> None:
    """Wait for the kernels that run on GPUs, and raise the error of one that failed. Other targets never lag."""
    for target in TARGETS.loaded():
        target.synchronize()
