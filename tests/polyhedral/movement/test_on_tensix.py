"""Derived reductions, halos, shifts, frames and chains, on a simulator of Tenstorrent's chip."""

import numpy as np
import pytest
from wormhole_harness import BF16, TARGET, error, needs_libttsim, normal

import corelane.tile as T
from benchmarks import mapping_kernels
from examples.tile_cannon import cannon
from examples.tile_gemm import gemm
from examples.tile_halo import RATE, diffuse

pytestmark = pytest.mark.slow
ON_CHIP = {"target": TARGET, "mesh": "p150" if TARGET == "blackhole" else "n150"}


def on_chip(program, mapping, *inputs, having):
    last = len(inputs) if program.kernel.name in ("convolution", "decode") else None
    kernel = T.compile(program, out_idx=last, mapping=mapping, **ON_CHIP)
    assert having in kernel.get_kernel_source()
    return kernel(*inputs)


def test_a_split_product():
    a, b = normal(32, 160, dtype=BF16), normal(160, 32, dtype=BF16)
    found = on_chip(gemm.get_tir(a, b, 32, 32, 32, T.bfloat16), {"split": 3}, a, b, having="split in 3")
    assert error(found, a.astype(float) @ b.astype(float)) < 5e-3


def test_halos():
    plate = normal(40, 50)
    u = np.pad(plate, 1)
    want = plate * (1 - 4 * RATE) + (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) * RATE
    assert error(on_chip(diffuse.get_tir(plate), {"exchange": True}, plate, having="halos"), want) < 1e-6


@needs_libttsim
@pytest.mark.parametrize(
    ("program", "mapping", "having"),
    [
        (lambda *x: cannon.get_tir(*x, 32, T.bfloat16), {"rows": 1, "columns": 0, "exchange": True}, "shifts"),
        (
            lambda *x: gemm.get_tir(*x, 32, 32, 32, T.bfloat16),
            {"rows": 1, "columns": 0, "share": True, "forward": True},
            "forwarded",
        ),
    ],
)
def test_tiles_that_are_passed_on(program, mapping, having):
    a, b = normal(2, 96, 96, dtype=BF16)
    assert error(on_chip(program(a, b), mapping, a, b, having=having), a.astype(float) @ b.astype(float)) < 5e-3


@needs_libttsim
def test_a_convolution_with_frames_and_halos():
    x, w = normal(6, 32, 32, dtype=BF16), normal(3, 3, 32, 32, dtype=BF16)
    padded = np.pad(x.astype(float), ((1, 1), (1, 1), (0, 0)))
    want = np.maximum(sum(padded[i : i + 6, j : j + 32] @ w[i, j].astype(float) for i in range(3) for j in range(3)), 0)
    mapping = {"exchange": True, "split": False}
    assert error(on_chip(mapping_kernels.convolution(6, 32, 32, 32, 32), mapping, x, w, having="frames"), want) < 5e-3


@needs_libttsim
def test_a_split_softmax():
    q, (k, v) = normal(32, 32, dtype=BF16), normal(2, 96, 32, dtype=BF16)
    weights = np.exp(q.astype(float) @ k.astype(float).T / 32**0.5)
    found = on_chip(mapping_kernels.decode(32, 32, 96, 32), {"split": 4}, q, k, v, having="split in 4")
    assert error(found, weights / weights.sum(1, keepdims=True) @ v.astype(float)) < 1e-2
