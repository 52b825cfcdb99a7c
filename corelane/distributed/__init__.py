"""Kernels on several devices and machines, with torch.distributed. docs/distributed.md describes it."""

from corelane.distributed.attention import ring_attention
from corelane.distributed.kernels import on_shards
from corelane.distributed.matmuls import all_gather_matmul, matmul_reduce_scatter
from corelane.distributed.ranks import init

__all__ = ["all_gather_matmul", "init", "matmul_reduce_scatter", "on_shards", "ring_attention"]
