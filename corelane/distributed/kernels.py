"""Running any kernel on each rank's shards of DTensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.builder import caller_span
from corelane.distributed.ranks import agree, arrived, chunks, distributed, local_part, reporting
from corelane.kernels import results_of

Placements = Placement | Sequence[Placement]


def _listed(placements: Placements) -> list[Placement]:
    return [placements] if isinstance(placements, Placement) else list(placements)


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

    def run(*args: Any, **kwargs: Any) -> Any:
        mesh = agree(name, [*args, *kwargs.values()])
        wanted = [*inputs, *[None] * len(args)]
        result = kernel(*map(_shard, args, wanted), **{key: _shard(value, None) for key, value in kwargs.items()})
        results = results_of(result)
        if len(results) != len(outputs):
            raise ArgumentError(
                f"{name}() returns {len(results)} tensors, and `outputs` places {len(outputs)}", caller_span()
            )
        joined = [_joined(local, mesh, _listed(each)) for local, each in zip(results, outputs, strict=True)]
        if result is None:
            return None
        return tuple(joined) if isinstance(result, tuple | list) else joined[0]

    return run


def _shard(value: Any, placements: Placements | None) -> Any:
    if placements is not None:
        return local_part(value, _listed(placements))
    return arrived(value) if isinstance(value, DTensor) else value


def _joined(local: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """Shards may be uneven, so the whole shape is found from all of theirs."""
    if len(placements) != mesh.ndim:
        raise ArgumentError(f"a mesh of {mesh.ndim} dimensions needs as many placements for a tensor", caller_span())
    shape = list(local.shape)
    for axis, placement in reversed(list(enumerate(placements))):
        own = torch.tensor(shape, device=mesh.device_type)
        gathered = [torch.empty_like(own) for _ in range(mesh.size(axis))]
        with reporting("joining the results"):
            dist.all_gather(gathered, own, group=mesh.get_group(axis))
        shapes = [each.tolist() for each in gathered]
        expected = [list(shape) for _ in shapes]
        if (dim := getattr(placement, "dim", None)) is not None:
            shape[dim] = sum(each[dim] for each in shapes)
            for each, part in zip(expected, chunks(shape[dim], len(shapes)), strict=True):
                each[dim] = len(part)
        if shapes != expected:
            raise ArgumentError(f"the ranks' results, of shapes {shapes}, do not form a {placement!r}", caller_span())
    return distributed(local, mesh, placements, shape)
