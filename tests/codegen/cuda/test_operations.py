"""`corelane.ops` with a GPU's tiles, in shapes that would leave most multiprocessors idle."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gpu import on_gpu
from wormhole_harness import error, normal

import corelane.tile as T
from corelane import ops
from corelane.ops import gpu_tiles
from corelane.runtime.targets.tiling import WARPS


@pytest.mark.slow
@pytest.mark.parametrize("rows", [3, 70])
def test_a_skinny_product_is_split_through_shared_memory(rows):
    x, weight, bias = (normal(*shape, dtype=np.float16) for shape in ((rows, 8200), (200, 8200), (200,)))
    with on_gpu() as builds:
        got = ops.linear(x, weight, bias)
        assert "from core to core" in builds.notes and "global memory" not in builds.notes
    assert error(got, x.astype(float) @ weight.astype(float).T + bias) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("length", "causal"), [(1, True), (5, True), (5, False), (100, True)])
def test_decoding_splits_the_keys(length, causal):
    q, k, v = normal(2, 4, length, 64, dtype=np.float16), *normal(2, 2, 2, 1100, 64, dtype=np.float16)
    with on_gpu() as builds:
        got = ops.attention(q, k, v, causal=causal)
        assert "`shares`" in builds.notes and "global memory" not in builds.notes
        assert [launch["early"] for launch in builds.last.facts["launches"]] == [False, builds.hopper]
    mask = torch.ones(length, 1100).tril(1100 - length).bool() if causal else None
    want = F.scaled_dot_product_attention(*(torch.from_numpy(x).double() for x in (q, k, v)), mask, enable_gqa=True)
    assert error(got, want) < 2e-3


@pytest.mark.slow
def test_parts_that_see_no_key_add_nothing():
    q, k, v = normal(3, 6, 1, 40, dtype=np.float16), *normal(2, 3, 2, 900, 40, dtype=np.float16)
    mask = np.arange(900) >= np.array([0, 890, 900])[:, None, None, None]
    with on_gpu() as builds:
        got = ops.attention(q, k, v, mask=mask)
        assert "`shares`" in builds.notes
    given = (torch.from_numpy(x[:2]).double() for x in (q, k, v))
    assert error(got[:2], F.scaled_dot_product_attention(*given, torch.from_numpy(mask[:2]), enable_gqa=True)) < 2e-3
    assert (got[2] == 0).all()


@pytest.mark.slow
@pytest.mark.parametrize(("n", "k", "dtype"), [(1100, 2100, "float16"), (5, 24, "float32")])
def test_one_rows_products_in_a_program_share_a_ring_of_weights(n, k, dtype):
    @T.jit(mapping={"fuse": True})
    def two_layers(x, up, bias, down):
        x: T.Tensor((1, k), dtype)
        up: T.Tensor((n, k), dtype)
        bias: T.Tensor((n,), dtype)
        down: T.Tensor((k, n), dtype)
        return ops.linear(ops.linear(x, up, bias, activation="relu"), down, residual=x)

    x, up, bias, down = (normal(*shape, dtype=dtype) / 4 for shape in ((1, k), (n, k), (n,), (k, n)))
    with on_gpu() as builds:
        got = two_layers(x, up, bias, down)
        assert "global memory" not in builds.notes and "the product" not in builds.notes
        (launch,) = next(iter(builds.compiled))[0].kernel.launches
    assert sum(ring.slot_bytes == 16 << 10 for ring in launch.rings) == 1
    assert error(got, np.maximum(x.astype(float) @ up.T + bias, 0) @ down.T + x) < 1e-3


def test_a_transposed_left_operand_is_used_where_it_lies():
    a, b = normal(200, 1360, dtype=np.float16), normal(200, 720, dtype=np.float16)
    with on_gpu() as builds:
        got = ops.matmul(a.T, b)
        assert ("uses wgmma" in builds.notes and "a copy of `a` uses TMA" in builds.notes) == builds.hopper
        assert "a: float16[batch, k, m]" in next(iter(builds.compiled))[0].text
    assert error(got, a.astype(float).T @ b.astype(float)) < 1e-3


@pytest.mark.parametrize(("cores", "shared"), [(132, 227 << 10), (108, 163 << 10), (20, 99 << 10)])
def test_tiles_keep_most_of_a_card_busy(cores, shared):
    tiling, rng = WARPS._replace(cores=cores, shared_bytes=shared), np.random.default_rng(0)
    for m, n, k in (2 ** rng.uniform((0, 11, 12), 14, (100, 3))).astype(int).tolist():
        _, (bm, bn, _, _), parts = gpu_tiles.ranked(tiling, "bfloat16", 1, m, n, k)[0]
        blocks = math.ceil(m / bm) * math.ceil(n / bn) * parts
        assert blocks / math.ceil(blocks / cores) > 0.45 * cores, (m, n, k)
