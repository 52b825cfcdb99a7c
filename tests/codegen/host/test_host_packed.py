"""Products with packed weights, which are unpacked in registers, against `Packed.unpack` and float64."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import corelane as cl
import corelane.tile as T
from corelane.codegen.host.cpu import find_cpu
from corelane.runtime.targets.host import launcher

FORMATS = [cl.int4, cl.uint4, cl.float4_e2m1, cl.mxfp4, cl.bfloat4_b, cl.bfloat8_b, cl.mxfp8, cl.mxfp8_e5m2]
slow = pytest.mark.slow


def product(x, weights, stored, dtype, rows, depth, swapped=False):
    m, n, k = T.const("m, n, k")
    x: T.Tensor((k, m) if swapped else (m, k), dtype)
    weights: T.Tensor((n, k), stored)
    out = T.empty((n, m) if swapped else (m, n), T.float32)

    with T.Kernel(T.ceildiv(n, rows)) as block:
        part, packed = (
            T.alloc_shared((depth, m) if swapped else (m, depth), dtype),
            T.alloc_shared((rows, depth), stored),
        )
        total = T.alloc_fragment((rows, m) if swapped else (m, rows), T.float32)
        T.clear(total)
        for step in T.Pipelined(T.ceildiv(k, depth), num_stages=2):
            T.copy(weights[block * rows, step * depth], packed)
            if swapped:
                T.copy(x[step * depth, 0], part)
                T.gemm(packed, part, total)
            else:
                T.copy(x[0, step * depth], part)
                T.gemm(part, packed, total, transpose_B=True)
        T.copy(total, out[block * rows, 0] if swapped else out[0, block * rows])
    return out


@pytest.fixture(params=["native", pytest.param(16, marks=slow), pytest.param(64, marks=slow)])
def any_vectors(request, monkeypatch, tmp_path):
    """LLVM splits vectors that are wider than the processor's, so the code for other processors can run here."""
    if request.param != "native":
        monkeypatch.setenv("CORELANE_CACHE_DIR", str(tmp_path))
        if request.param > find_cpu().vector_bytes and find_cpu().is_x86 and find_cpu().vector_bytes < 32:
            pytest.skip("it takes AVX2")
        monkeypatch.setattr(launcher, "cpu_of", lambda _: replace(find_cpu(), vector_bytes=request.param))


def multiplied(x, weights, stored, *rest):
    kernel, given = T.jit(product), (x, weights, stored.name, x.dtype.name, *rest)
    assert "PlaneProduct" in repr(kernel.lower(*given).compiled.job().kernel)
    return kernel(*given)


@pytest.mark.parametrize(
    "stored", [each if each in (cl.mxfp4, cl.mxfp8) else pytest.param(each, marks=slow) for each in FORMATS], ids=str
)
def test_every_code_under_every_kind_of_scale_is_exact(stored, any_vectors):
    """A row has one byte that is not zero, somewhere, and `x` tells the columns apart."""
    scales = np.repeat([0, 1, 7, 127, 200, 250, 255] if stored.is_scaled else [0], 256).astype(np.uint8)
    rows, depth = np.arange(len(scales)), 128
    codes = np.zeros((len(rows), depth * stored.bits // 8), np.uint8)
    codes[rows, rows * 5 % codes.shape[1]] = rows % 256
    plane = np.full((len(rows), depth // stored.group), 127, np.uint8)
    plane[rows, rows * 5 % codes.shape[1] * 8 // stored.bits // stored.group] = scales
    weights = cl.Packed.from_bytes(stored, codes, plane if stored.is_scaled else None)
    x = (1 / 2.0 ** (np.arange(depth) % 7))[None].astype(np.float32)
    with np.errstate(all="ignore"):
        want = (x * np.asarray(weights.unpack(), np.float32)).sum(axis=1, dtype=np.float32)
    np.testing.assert_allclose(multiplied(x, weights, stored, 32, depth)[0], want, rtol=0, atol=2e-45)


@slow
@pytest.mark.parametrize("seed", range(16))
def test_random_shapes(seed):
    rng, stored = np.random.default_rng(seed), FORMATS[seed % len(FORMATS)]
    m, n, rows = rng.choice([1, 2, 3, 5, 16]), rng.integers(1, 80), rng.choice([1, 3, 7, 32])
    k, depth, swapped = 32 * rng.integers(1, 20), rng.choice([64, 192]), bool(rng.integers(2))
    dtype = rng.choice([np.float32, np.float16, ml_dtypes.bfloat16])
    weights, x = cl.Packed(3 * abs(rng.standard_normal((n, k))) - 2, stored), rng.standard_normal((m, k)).astype(dtype)
    got = multiplied(x.T.copy() if swapped else x, weights, stored, int(rows), int(depth), swapped)
    want = x.astype(float) @ np.asarray(weights.unpack(), float).T
    np.testing.assert_allclose(got.T if swapped else got, want, rtol=1e-5, atol=1e-4)
