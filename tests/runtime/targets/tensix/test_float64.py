"""float64, which the processors emulate."""

import numpy as np
import pytest
from blockwise import blockwise
from wormhole_harness import TARGET, large, normal

import corelane as cl

pytestmark = pytest.mark.slow
X, Y = normal(3, 4).astype(float) / 3, normal(3, 4, seed=1).astype(float) * 1e100


@pytest.mark.parametrize(
    ("function", "reference", "dtype"),
    [
        (lambda x, y: cl.where(x < 0, x / y, x * y - 1), lambda x, y: np.where(x < 0, x / y, x * y - 1), float),
        large(lambda x, y: cl.math.sqrt(abs(y)) * cl.math.exp(x), lambda x, y: abs(y) ** 0.5 * np.exp(x), float),
        large(lambda x, y: x @ y.T @ x + y.sum(0), lambda x, y: x @ y.T @ x + y.sum(0), float),
        (lambda x, y: (x * 1e6).astype(cl.int32) + 1, lambda x, y: (x * 1e6).astype(int) + 1, np.int32),
        (lambda x, y: (x + x).astype(cl.float32) * 2, lambda x, y: (x + x).astype("f4") * 2, np.float32),
    ],
)
def test_arithmetic_is_right_and_draws_a_warning(function, reference, dtype):
    with pytest.warns(cl.KernelWarning, match="has no float64") as caught:
        got = blockwise(function, X, Y, dtype=dtype, target=TARGET)
    assert caught[0].filename == __file__
    np.testing.assert_allclose(got, reference(X, Y), rtol=1e-13)


def test_a_copy_keeps_every_bit_and_draws_no_warning(recwarn):
    x = np.array([5e-324, -0.0, np.nan, np.pi])
    assert blockwise(lambda x: x, x, target=TARGET).tobytes() == x.tobytes() and not recwarn
