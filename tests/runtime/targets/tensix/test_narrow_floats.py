"""float8, and the bits of narrow floats, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from blockwise import blockwise
from wormhole_harness import BF16, HAS_LIBTTSIM, TARGET, error, large, normal

import corelane as cl

pytestmark = pytest.mark.slow
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
NARROW = [E4M3, E5M2, large(np.dtype(np.float16)), large(BF16)]


def codes(dtype):
    """All of them, apart from bfloat16's subnormal numbers, which the chip takes for zero."""
    every = np.arange(1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}")
    return np.where(every & 0x7F80, every, 0) if dtype == BF16 else every


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_code_is_decoded(dtype):
    got = blockwise(lambda x: cl.bitcast(x, dtype).astype(cl.float32), codes(dtype), dtype="f4", target=TARGET)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(got, codes(dtype).view(dtype).astype(np.float32))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_value_is_encoded(dtype):
    want = codes(dtype)
    with np.errstate(invalid="ignore"):
        values = want.view(dtype).astype(np.float32)
    got = blockwise(lambda x: cl.bitcast(x.astype(dtype), want.dtype), values, dtype=want.dtype, target=TARGET)
    numbers = ~np.isnan(values)
    np.testing.assert_array_equal(got[numbers], want[numbers])
    assert np.isnan(got[~numbers].view(dtype).astype(np.float32)).all()


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_rounding_at_and_beside_every_tie(dtype):
    values = codes(dtype).view(dtype).astype(np.float32)
    values = np.sort(values[np.isfinite(values)])
    ties = np.concatenate([(values[1:] + values[:-1]) / 2, np.float32([464, -500, 61440, -61439, 1e30, np.inf])])
    x = np.concatenate([ties, np.nextafter(ties, np.float32(0)), ties * np.float32(1 + 2**-23)][: 1 + 2 * HAS_LIBTTSIM])
    want = (x.clip(-448, 448) if dtype == E4M3 else x).astype(dtype)
    got = blockwise(lambda x: x.astype(dtype), x, dtype=dtype, target=TARGET)
    np.testing.assert_array_equal(got.astype(np.float32), want.astype(np.float32))


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_a_product(dtype):
    a, b = normal(32, 64, dtype=dtype), normal(32, 64, dtype=dtype, seed=1)
    got = blockwise(lambda a, b: a @ b.T, a, b, shape=(32, 32), dtype=np.float32, target=TARGET)
    assert error(got, a.astype(float) @ b.astype(float).T) < 1e-3


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_single_elements_in_a_mover(dtype):
    @cl.kernel(grid=(1, 1), target=TARGET)
    def halve(x, halves, bits):
        @cl.datamovement
        def move():
            for i in range(x.shape[0]):
                halves[i] = (x[i].astype(cl.float32) / 2).astype(dtype)
                bits[i] = cl.bitcast(x[i], cl.uint8)

    x = np.uint8([0, 1, 3, 9, 0x55, 0x7B, 0x83, 0xF7]).view(dtype)
    halves, bits = np.ones(8, dtype), np.full(8, 111, np.uint8)
    halve(x, halves, bits)
    np.testing.assert_array_equal(halves.view(np.uint8), (x.astype(np.float32) / 2).astype(dtype).view(np.uint8))
    np.testing.assert_array_equal(bits, x.view(np.uint8))
