"""The ranks of a device mesh: starting them, making sure that they agree, and passing blocks round their ring."""

from __future__ import annotations

import atexit
import datetime
import math
import numbers
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

from corelane.dataflow.errors import ArgumentError, DeviceError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.runtime.memory.storage import check_storage

_DESCRIPTION_BYTES = 1024
_CHECKSUM_BYTES = 4  # of the whole description, which may be cut short
_PARTING_SECONDS = 0.1
_MISFIT = "whose shard is"  # said of a DTensor whose shard does not follow from its shape and placements


def init(
    shape: int | Sequence[int] | None = None,
    names: Sequence[str] | None = None,
    *,
    device: str | torch.device | None = None,
    timeout: float = 60.0,
) -> DeviceMesh:
    """Join the ranks that torchrun started, or be the only one. No wait for a peer lasts over `timeout` seconds."""
    device = str(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device not in ("cpu", "cuda"):
        raise ArgumentError(f'`device` is "cpu" or "cuda", not {device!r}', caller_span())
    if not timeout > 0:
        raise ArgumentError(f"`timeout` is a positive number of seconds, not {timeout!r}", caller_span())
    backend = "nccl" if device == "cuda" else "gloo"
    limit = datetime.timedelta(seconds=timeout)
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if not dist.is_initialized():
        alone: dict[str, Any] = {}
        if "RANK" not in os.environ:
            alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}  # type: ignore[attr-defined]
        with reporting("joining the other ranks"):
            dist.init_process_group(backend, timeout=limit, **alone)
        # Gloo's threads outlive their groups, and need the GIL to free a collective's tensors. If Python has begun to
        # finalise by then, the process aborts. They cannot be joined, so they are given time.
        atexit.register(time.sleep, _PARTING_SECONDS * (backend == "gloo"))
    sizes = tuple(shape) if isinstance(shape, Sequence) else () if shape is None else (shape,)
    sizes = sizes or (dist.get_world_size(),)
    if not all(isinstance(n, numbers.Integral) and n > 0 for n in sizes) or math.prod(sizes) != dist.get_world_size():
        raise ArgumentError(f"{dist.get_world_size()} ranks do not form a mesh of {sizes}", caller_span())
    names = (names,) if isinstance(names, str) else tuple(names or map(str, range(len(sizes))))
    if not len(names) == len(set(names)) == len(sizes):
        raise ArgumentError(f"each dimension of a mesh of {sizes} needs its own name, not {names}", caller_span())
    # The groups that a mesh makes for itself would wait for torch's default, which is half an hour.
    ranks = torch.arange(dist.get_world_size()).reshape(sizes)
    lines = [ranks.movedim(axis, -1).reshape(-1, size).tolist() for axis, size in enumerate(sizes)]
    with reporting("joining the other ranks"):
        groups = [dist.new_subgroups_by_enumeration(each, timeout=limit)[0] for each in lines]  # type: ignore[no-untyped-call]
    return DeviceMesh.from_group(groups, device, ranks, mesh_dim_names=names)


@contextmanager
def reporting(doing: str) -> Iterator[None]:
    """Turn the failure of a collective into a DeviceError."""
    try:
        yield
    except RuntimeError as error:
        raise DeviceError(
            f"rank {dist.get_rank() if dist.is_initialized() else os.environ.get('RANK', 0)} failed while {doing}: "
            + str(error).partition("\n")[0],
            caller_span(),
            "Another rank has probably died, or did not make this call in time.",
        ) from error


def _described(value: object) -> str:
    """What the ranks must agree on. Numbers may differ, since a rank may pass its own offset."""
    if isinstance(value, DTensor):
        kind = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)} {list(value.placements)}"
        shard = value.to_local().shape
        return kind if shard == _local_shape(value) else f"{kind} {_MISFIT} {list(shard)}"
    if isinstance(value, torch.Tensor):
        return "a plain tensor"
    return repr(value) if isinstance(value, bool) else "_"


def _local_shape(tensor: DTensor) -> torch.Size:
    shape, mesh = list(tensor.shape), tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if placement.is_shard():
            dim = placement.dim  # type: ignore[attr-defined]
            shape[dim] = len(chunks(shape[dim], mesh.size(axis))[mesh.get_local_rank(axis)])
    return torch.Size(shape)


def agree(name: str, arguments: Sequence[object], **settings: object) -> DeviceMesh:
    """The mesh of a call's tensors, once all its ranks are seen to make the same call. If not, they all raise.

    `settings` must be equal on all ranks, even if they are numbers.
    """
    meshes = [value.device_mesh for value in arguments if isinstance(value, DTensor)]
    if not meshes or any(mesh != meshes[0] for mesh in meshes):
        raise ArgumentError(f"{name}() takes DTensors, all on one device mesh", caller_span())
    if (mesh := meshes[0]).get_coordinate() is None:
        raise ArgumentError(f"rank {dist.get_rank()} is not on the mesh of these tensors", caller_span())
    parts = [*map(_described, arguments), *(f"{key}={value}" for key, value in settings.items())]
    call = f"{name}({', '.join(parts)})"
    text = zlib.crc32(call.encode()).to_bytes(_CHECKSUM_BYTES) + call.encode()
    text = text[:_DESCRIPTION_BYTES].ljust(_DESCRIPTION_BYTES)
    calls = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(mesh.device_type)[None]
    with reporting(f"starting {name}()"):
        for axis in reversed(range(mesh.ndim)):
            gathered = [torch.empty_like(calls) for _ in range(mesh.size(axis))]
            dist.all_gather(gathered, calls, group=mesh.get_group(axis))
            calls = torch.cat(gathered)
        calls = calls.cpu()
    if not (calls == calls[0]).all() or _MISFIT in call:
        said = (row[_CHECKSUM_BYTES:].numpy().tobytes().decode(errors="replace").rstrip() for row in calls)
        lines = (f"\n  rank {rank}: {words}" for rank, words in zip(mesh.mesh.flatten().tolist(), said, strict=True))
        raise ArgumentError("the ranks disagree about this call:" + "".join(lines), caller_span())
    return mesh


def empty(like: torch.Tensor, *shape: int) -> torch.Tensor:
    """On a CPU, first touching a block costs more than sending it. NumPy, unlike torch, asks for huge pages."""
    if like.device.type != "cpu" or 0 in shape:
        return like.new_empty(shape)
    return torch.from_numpy(np.empty((*shape[:-1], shape[-1] * like.itemsize), np.uint8)).view(like.dtype)


def chunks(size: int, count: int) -> list[range]:
    """The indices that each rank holds of a sharded axis, as torch splits them."""
    step = -(-size // count)
    return [range(min(n * step, size), min(n * step + step, size)) for n in range(count)]


def local_part(tensor: object, placements: Sequence[Placement]) -> torch.Tensor:
    return moved_part(tensor, placements).contiguous()


def moved_part(tensor: object, placements: Sequence[Placement]) -> torch.Tensor:
    """This rank's shard of a tensor, moved to these placements first if it has others."""
    if not isinstance(tensor, DTensor):
        raise ArgumentError(f"expected a DTensor, not a {type(tensor).__name__}", caller_span())
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ArgumentError("kernels have no gradients", caller_span(), "Detach the tensor, or use torch.no_grad().")
    check_storage(tensor._local_tensor)
    wanted = fitted(placements, tensor.device_mesh, tensor.ndim)
    if wanted == tensor.placements:
        return arrived(tensor)
    if any(new.is_partial() and new != old for new, old in zip(wanted, tensor.placements, strict=True)):
        raise ArgumentError(f"a tensor cannot be moved from {tensor.placements} to {wanted}", caller_span())
    with reporting("redistributing a tensor"):
        return arrived(tensor.redistribute(placements=wanted))


def fitted(placements: Sequence[Placement], mesh: DeviceMesh, rank: int) -> tuple[Placement, ...]:
    """Placements that are checked against a mesh and a tensor of this many dimensions, with axes counted from 0."""
    if len(placements) != mesh.ndim:
        raise ArgumentError(f"a mesh of {mesh.ndim} dimensions needs as many placements for a tensor", caller_span())
    for each in placements:
        if isinstance(each, Shard) and not -rank <= each.dim < rank:
            raise ArgumentError(f"a tensor of {rank} dimensions cannot be placed as {each!r}", caller_span())
    return tuple(Shard(each.dim % rank) if type(each) is Shard else each for each in placements)


def arrived(tensor: DTensor) -> torch.Tensor:
    """This rank's shard, once the collective that fills it has finished. Kernels read memory behind torch's back."""
    with torch.no_grad():
        local = tensor.to_local()
    return local.wait() if hasattr(local, "wait") else local


def distributed(
    local: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    strides = torch.empty(tuple(shape), device="meta").stride()
    return DTensor.from_local(local.contiguous(), mesh, placements, shape=torch.Size(shape), stride=strides)


class RankRing:
    """The ranks of a mesh. A block moves to the next one in the background, while kernels run."""

    def __init__(self, mesh: DeviceMesh) -> None:
        if mesh.ndim > 1:
            raise ArgumentError("this takes a mesh of one dimension", caller_span(), 'Slice one out: mesh["name"].')
        self._group, self.rank, self.size = mesh.get_group(), mesh.get_local_rank(), mesh.size()

    @contextmanager
    def passing(self, outgoing: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor]) -> Iterator[None]:
        """The transfers start on entry, and are complete on exit."""
        ends = [(dist.irecv, incoming, -1), (dist.isend, outgoing, 1)]
        operations = [
            dist.P2POp(start, block, group=self._group, group_peer=(self.rank + step) % self.size)
            for start, blocks, step in ends
            for block in blocks
            if block.numel()
        ]
        with reporting("passing a block round the ring"):
            pending = dist.batch_isend_irecv(operations) if operations else []
        yield
        with reporting("passing a block round the ring"):
            for work in pending:
                work.wait()

    def circulate(self, blocks: Sequence[torch.Tensor], dim: int, length: int) -> Iterator[tuple[range, Any]]:
        """Each rank's shards of an axis in turn, this one's first, with their indices. The next are already coming."""
        parts = chunks(length, self.size)
        for step in range(self.size):
            here, coming = parts[self.rank - step], parts[self.rank - step - 1]
            outgoing = blocks if step < self.size - 1 else ()
            incoming = [empty(block, *block.shape[:dim], len(coming), *block.shape[dim + 1 :]) for block in outgoing]
            with self.passing(outgoing, incoming):
                if here:
                    yield here, blocks
            blocks = incoming
