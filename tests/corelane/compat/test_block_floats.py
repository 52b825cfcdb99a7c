"""The ttnn stand-in's block floats, and its tensors in L1."""

import warnings

import numpy as np
import pytest
import torch
from format_rules import rounded

import corelane as cl
from corelane.compat import ttl, ttnn
from corelane.runtime.driver.session import PROCESS, Settings


def tripling(like_output=True):
    @ttl.operation(grid=(1, 1))
    def triple(a, out, other):
        given = ttl.make_dataflow_buffer_like(a, shape=(1, 2))
        results = ttl.make_dataflow_buffer_like(out if like_output else other, shape=(1, 2))

        @ttl.compute()
        def compute():
            with given.wait() as x, results.reserve() as y:
                y.store(x * 3)

        @ttl.datamovement()
        def move():
            with given.reserve() as x:
                ttl.copy(a[0, 0:2], x).wait()
            with results.wait() as y:
                ttl.copy(y, out[0, 0:2]).wait()

    return triple


def stored(x, name):
    return rounded(np.pad(x, ((0, 0), (0, -x.shape[1] % 16))), name)[:, : x.shape[1]]


@pytest.mark.parametrize("name", ["bfloat8_b", "bfloat4_b"])
def test_tensors_and_operations_round(name):
    x, dtype = torch.randn(20, 50, generator=torch.manual_seed(0)), getattr(ttnn, name)
    a, out = ttnn.from_torch(x, dtype), ttnn.zeros((20, 50), dtype)
    tripling()(a, out, None)
    want = stored(x.numpy(), name)
    assert a.dtype is (a * 3).dtype is dtype and ttnn.add(a, a, dtype=ttnn.float32).dtype is ttnn.float32
    np.testing.assert_array_equal(ttnn.to_torch(a).double(), want)
    np.testing.assert_array_equal(ttnn.to_torch(out).double(), stored(want * 3, name))


def test_a_copy_from_another_type_still_runs_and_says_so():
    a, out = ttnn.ones((32, 64), ttnn.bfloat8_b), ttnn.zeros((32, 64), ttnn.bfloat8_b)
    with pytest.warns(cl.KernelWarning, match="in bfloat16, as no chip would: cannot copy bfloat16"):
        tripling(like_output=False)(a, out, ttnn.zeros((32, 64)))
    assert (ttnn.to_torch(out) == 3).all()


@pytest.mark.parametrize(
    ("strategy", "grid", "shard", "fits"),
    [
        ("HEIGHT", (1, 2), (512, 1024), False),
        ("WIDTH", (2, 2), (1024, 256), True),
        ("BLOCK", (1, 2), (1024, 512), False),
    ],
)
def test_shards_that_overflow_l1_draw_a_warning(strategy, grid, shard, fits, monkeypatch):
    monkeypatch.setattr(PROCESS, "defaults", Settings(mesh="wormhole"))
    cores = ttnn.CoreGrid(y=grid[0], x=grid[1])
    config = ttnn.create_sharded_memory_config((1024, 1024), cores, ttnn.ShardStrategy[strategy])
    assert config.shard_spec.shard_shape == shard
    a, out = (ttnn.zeros((1024, 1024), memory_config=config) for _ in range(2))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        tripling()(a, out, None)
    assert [str(each.message).count("2,097,152 bytes") for each in seen if "L1" in str(each.message)] == [1] * (
        not fits
    )
