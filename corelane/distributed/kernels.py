"""Running any kernel on each rank's shards of DTensors."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.distributed.ranks import agree, arrived, chunks, distributed, fitted, moved_part, reporting
from corelane.kernels.explicit import results_of
from corelane.runtime.memory.storage import versioned

Placements = Placement | Sequence[Placement]
_MOST_DIMENSIONS = 64  # torch's own limit


def _listed(placements: Placements) -> list[Placement]:
    listed = list(placements) if isinstance(placements, Sequence) else [placements]
    if not all(isinstance(each, Placement) for each in listed):
        raise ArgumentError(f"expected torch's placements, such as Shard(0), not {placements!r}", caller_span())
    return listed


def on_shards(
    kernel: Callable[..., Any],
    *,
    inputs: Sequence[Placements | None] = (),
    outputs: Sequence[Placements] = (),
) -> Callable[..., Any]:
    """A function that calls the kernel with this rank's shard of each DTensor.

    `inputs` has the placements that the first arguments are moved to. One with None, or no entry, is passed as it
    lies, so the kernel can write to it. `outputs` has the placements of the tensors that the kernel returns.
    """
    name = getattr(kernel, "__name__", "kernel")
    if isinstance(inputs, Placement) or isinstance(outputs, Placement):
        raise ArgumentError("`inputs` and `outputs` are lists, with an entry for each tensor", caller_span())
    moves = {n: _listed(each) for n, each in enumerate(inputs) if each is not None}
    places = [_listed(each) for each in outputs]

    def run(*args: Any, **kwargs: Any) -> Any:
        mesh = agree(name, [*args, *kwargs.values()])
        if (last := max(moves, default=-1)) >= len(args):
            message = f"`inputs` places argument {last + 1} of {name}(), and only {len(args)} are passed by position"
            raise ArgumentError(message, caller_span())
        shards = [moved_part(value, moves[n]) if n in moves else _shard(value) for n, value in enumerate(args)]
        moved = [n for n in moves if fitted(moves[n], mesh, args[n].ndim) != args[n].placements]
        shards = [versioned(shard) if n in moved else shard for n, shard in enumerate(shards)]
        named = {key: _shard(value) for key, value in kwargs.items()}
        versions = [
            (n, whole, shard, shard._version)
            for n, (whole, shard) in enumerate(zip([*args, *kwargs.values()], [*shards, *named.values()], strict=True))
            if isinstance(whole, DTensor) and not shard.is_inference()
        ]
        result = kernel(*shards, **named)
        results = results_of(result)
        for n, whole, shard, version in versions:
            if shard._version != version and n not in moved:
                torch.autograd.graph.increment_version(whole)  # autograd saves the DTensor, which has its own count
            elif shard._version != version and not any(each is shard for each in results):
                raise ArgumentError(
                    f"{name}() writes to argument {n + 1}, which `inputs` has moved, so it wrote to a copy",
                    caller_span(),
                    "Redistribute the tensor before the call.",
                )
        if len(results) != len(outputs):
            message = f"{name}() returns {len(results)} tensors, and `outputs` places {len(outputs)}"
            raise ArgumentError(message, caller_span())
        joined = [_joined(local, mesh, each) for local, each in zip(results, places, strict=True)]
        if result is None:
            return None
        return tuple(joined) if isinstance(result, tuple | list) else joined[0]

    return run


def _shard(value: Any) -> Any:
    return arrived(value) if isinstance(value, DTensor) else value


def _joined(local: object, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """Shards may be uneven, so the whole shape is found from all of theirs."""
    if not isinstance(local, torch.Tensor):
        raise ArgumentError(f"`outputs` places torch tensors, not a {type(local).__name__}", caller_span())
    shape, kind = list(local.shape), [local.ndim, zlib.crc32(str(local.dtype).encode())]
    for axis in reversed(range(mesh.ndim)):
        # gloo aborts the process if the ranks' messages differ in length.
        own = torch.tensor([*kind, *shape, *[0] * (_MOST_DIMENSIONS - len(shape))], device=mesh.device_type)
        gathered = [torch.empty_like(own) for _ in range(mesh.size(axis))]
        with reporting("joining the results"):
            dist.all_gather(gathered, own, group=mesh.get_group(axis))
        rows = [each.tolist() for each in gathered]
        if any(row[:2] != kind for row in rows):
            raise ArgumentError("the ranks' results differ in their types or numbers of dimensions", caller_span())
        shapes = [row[2 : 2 + local.ndim] for row in rows]
        placement = fitted(placements, mesh, local.ndim)[axis]
        expected = [list(shape) for _ in shapes]
        if (dim := getattr(placement, "dim", None)) is not None:
            shape[dim] = sum(each[dim] for each in shapes)
            for each, part in zip(expected, chunks(shape[dim], len(shapes)), strict=True):
                each[dim] = len(part)
        if shapes != expected:
            raise ArgumentError(f"the ranks' results, of shapes {shapes}, do not form a {placement!r}", caller_span())
    return distributed(local, mesh, placements, shape)
