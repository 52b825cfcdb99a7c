"""Products with packed weights that are unpacked in registers."""

import gpu
import ml_dtypes
import numpy as np
import pytest
from format_rules import GROUPS

import corelane as cl
from corelane.runtime.targets.registry import TARGETS

pytestmark = pytest.mark.slow


@cl.kernel(grid=(1, 1))
def stream(x, weights, out, depth, swapped=False):
    xs, ws = (cl.CircularBuffer((t.shape[0], depth), t.dtype) for t in (x, weights))
    results = cl.CircularBuffer(out.shape, out.dtype, depth=1)

    @cl.datamovement
    def move():
        for k in range(x.shape[1] // depth):
            with xs.reserve() as a, ws.reserve() as w:
                cl.copy(x.block(0, k), a).wait()
                cl.copy(weights.block(0, k), w).wait()
        with results.wait() as result:
            cl.copy(result, out).wait()

    @cl.compute
    def multiply():
        total = cl.full(out.shape, 1.0)
        for _ in range(x.shape[1] // depth):
            with xs.wait() as a, ws.wait() as w:
                total += w @ a.T if swapped else a @ w.T
        with results.reserve() as result:
            result.store(total)


def run(x, weights, depth, swapped, target):
    """The result, as `x @ weights.T`, and whether CUDA would unpack in registers."""
    out = np.full((len(x), weights.shape[0])[:: -1 if swapped else 1], np.nan, np.float32)
    kernel = stream.using(target=target)
    kernel(x, weights, out, depth, swapped)
    job = kernel.lower(x, weights, out, depth, swapped).compiled.job(target=TARGETS["cuda"])
    return (out.T if swapped else out) - 1, "PlaneProduct" in repr(job.kernel)


@pytest.mark.parametrize(
    ("name", "dtype", "m", "n", "depth", "swapped", "in_registers"),
    [
        ("int4", ml_dtypes.bfloat16, 1, 32, 1024, False, True),
        ("uint4", np.float16, 3, 16, 128, True, True),
        ("float4_e2m1", np.float16, 8, 48, 384, False, True),
        ("mxfp4", ml_dtypes.bfloat16, 20, 64, 256, True, True),
        ("mxfp8", ml_dtypes.bfloat16, 2, 32, 192, False, True),
        ("bfloat8_b", ml_dtypes.bfloat16, 32, 16, 64, False, True),
        ("bfloat4_b", ml_dtypes.bfloat16, 1, 1024, 128, False, True),
        ("mxfp4", np.float16, 1, 32, 1024, False, False),
        ("int4", ml_dtypes.bfloat16, 64, 64, 128, False, False),
    ],
)
def test_a_product_over_a_loop(name, dtype, m, n, depth, swapped, in_registers, target):
    rng = np.random.default_rng(0)
    x = rng.integers(-3, 4, (m, 2 * depth)).astype(dtype)
    scales = 2.0 ** rng.integers(0, 3, (n, 2 * depth // 16)).repeat(16, 1)
    weights = cl.Packed(rng.integers(-8, 16, (n, 2 * depth)) * (scales if GROUPS[name] > 2 else 0.5), name)
    got, is_direct = run(x, weights, depth, swapped, target)
    np.testing.assert_array_equal(got, x.astype(float) @ weights.unpack().T)
    assert is_direct == in_registers


@pytest.mark.skipif(not gpu.PRESENT, reason="there is no GPU")
@pytest.mark.parametrize("name", sorted(set(GROUPS) - {"mxfp8_e5m2"}))
def test_cuda_unpacks_every_code(name):
    """Each row has one byte that is not zero, so the product with ones is that byte's value."""
    dtype, codes = getattr(cl, name), np.zeros((256, 64), np.uint8)
    codes[np.arange(256), np.arange(256) % 64] = np.arange(256)
    depth = 64 * 8 // dtype.bits
    for scale in (60, 127, 200, 255) if dtype.element and dtype.is_scaled else (127, 200):
        scales = np.full((256, depth // dtype.group), scale, np.uint8) if dtype.is_scaled else None
        weights = cl.Packed.from_bytes(dtype, codes, scales)
        got, is_direct = run(np.ones((1, depth), ml_dtypes.bfloat16), weights, depth, False, "cuda")
        assert is_direct
        np.testing.assert_array_equal(got[0], weights.unpack().sum(1, np.float32) + np.float32(1) - np.float32(1))
