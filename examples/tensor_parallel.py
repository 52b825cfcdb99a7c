"""A layer of two matmuls over several ranks: `torchrun --nproc-per-node 2 examples/tensor_parallel.py`."""

import torch
from torch.distributed.tensor import Shard, distribute_tensor

from corelane import distributed, ops

if __name__ == "__main__":
    mesh = distributed.init()
    torch.manual_seed(0)
    x, up, down = torch.randn(50, 32), torch.randn(32, 70) / 6, torch.randn(70, 32) / 8
    expected = torch.nn.functional.gelu(x @ up) @ down
    x, up, down = (distribute_tensor(whole, mesh, [Shard(dim)]) for whole, dim in ((x, 0), (up, 1), (down, 0)))

    gelu = distributed.on_shards(ops.gelu, outputs=[Shard(1)])
    y = distributed.matmul_reduce_scatter(gelu(distributed.all_gather_matmul(x, up)), down)

    torch.testing.assert_close(y.full_tensor().cpu(), expected, rtol=1e-3, atol=1e-3)
    print(f"Passed: rank {mesh.get_rank()} of {mesh.size()}")
    torch.distributed.destroy_process_group()
