"""Fills by a mover, selection and storage formats on the chip."""

import numpy as np
import pytest
from blockwise import blockwise
from filling import check_filling
from format_rules import GROUPS, awkward
from wormhole_harness import BF16, TARGET, large, normal, on_both

import corelane as cl

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("dtype", [cl.bfloat16, *map(large, (cl.float32, cl.int8, cl.int4, cl.bfloat8_b))])
def test_a_mover_fills_blocks(dtype):
    check_filling(dtype, target=TARGET)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda a: a.argmax(1, keepdims=True), (32, 1)),
        large(lambda a: a.argmin(0), (64,)),
        large(lambda a: a.argmax(), (1,)),
        large(lambda a: cl.concatenate(a.topk(3), 1), (32, 6)),
        large(lambda a: cl.concatenate([a, a[:5] * 2]), (37, 64)),
    ],
)
def test_selection(function, shape):
    np.testing.assert_array_equal(*on_both(function, normal(32, 64, dtype=BF16), shape=shape, dtype=np.float32))


@pytest.mark.parametrize("name", [name if name in ("int4", "bfloat8_b") else large(name) for name in GROUPS])
def test_a_format_is_unpacked_exactly(name):
    packed = cl.Packed(awkward(np.random.default_rng(0), (32, 32)), name)
    np.testing.assert_array_equal(blockwise(lambda a: a, packed, dtype=np.float32, target=TARGET), packed.unpack())
