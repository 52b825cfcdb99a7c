"""What becomes of a kernel's writes to shards. This process plays the first of two ranks, which never talk."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import corelane as cl
import corelane.tile as T
from corelane.distributed import on_shards

MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


@cl.kernel(grid=(1, 1))
def fill(out):
    @cl.compute
    def write():
        for i in cl.parallel(out.shape[0]):
            out[i] = 7


@T.jit
def fill_as_bits(out):
    out: T.Tensor((4,), "float32")
    bits = T.view(out, (2, 2), "int32")
    with T.Kernel(1):
        for i, j in T.Parallel(2, 2):
            bits[i, j] = 0x40E00000


def fill_by_torch(out):
    out[:].fill_(7)


@pytest.mark.parametrize("kernel", [fill, fill_as_bits, fill_by_torch], ids=["explicit", "view", "torch"])
@pytest.mark.parametrize("called", MODES)
def test_a_write_arrives_or_is_refused_in_every_mode(mesh, kernel, called):
    for made in {torch.no_grad, called}:
        with made():
            whole = DTensor.from_local(torch.zeros(8), mesh, [Replicate()])
            split = DTensor.from_local(torch.zeros(4), mesh, [Shard(0)])
        with called():
            for _ in range(3):  # the later calls take the kernel's shortcut
                with pytest.raises(cl.ArgumentError, match="wrote to a copy"):
                    on_shards(kernel, inputs=[Shard(0)])(whole)
            on_shards(kernel, inputs=[Shard(0)])(split)
        assert split.to_local().tolist() == [7] * 4 and not whole.to_local().any()


@pytest.mark.parametrize("mode", MODES)
def test_a_moved_shard_may_be_read(mesh, mode):
    seen = []
    with mode():
        whole = DTensor.from_local(torch.arange(8.0), mesh, [Replicate()])
        on_shards(lambda x: seen.extend(x.tolist()), inputs=[Shard(0)])(whole)
    assert seen == [0, 1, 2, 3]


def test_autograd_learns_of_a_write_to_a_shard_that_it_saved(mesh):
    weight, x = (DTensor.from_local(torch.ones(4), mesh, [Replicate()]) for _ in range(2))
    loss = (weight.requires_grad_() * x).sum()
    on_shards(fill)(out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_freed_shard_is_not_moved(mesh):
    whole = DTensor.from_local(torch.ones(8), mesh, [Replicate()])
    whole.to_local().untyped_storage().resize_(0)
    with pytest.raises(cl.ArgumentError, match=f"(?s)^{__file__}.*freed or shrunk"):
        on_shards(fill, inputs=[Shard(0)])(whole)
