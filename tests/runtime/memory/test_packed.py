"""Packed tensors outside kernels: their rounding, their bytes, and what is refused."""

import ml_dtypes
import numpy as np
import pytest
import torch
from format_rules import GROUPS, awkward, rounded, sizes_by_code

import corelane as cl


@pytest.mark.parametrize("name", GROUPS)
def test_rounding_follows_the_rules(name):
    x = awkward(np.random.default_rng(0), (600, 64), span=110)
    x[:8] = np.ldexp(x[8:16].clip(-1, 1), -127)
    packed = cl.Packed(x, name)
    np.testing.assert_array_equal(packed.unpack(), rounded(x, name).astype(np.float32))
    again = cl.Packed(packed.unpack(), name)
    np.testing.assert_array_equal(again.unpack(), packed.unpack())
    bits = {"bfloat8_b": 8.5, "bfloat4_b": 4.5, "mxfp8": 8.25, "mxfp8_e5m2": 8.25, "mxfp4": 4.25}.get(name, 4)
    assert packed.nbytes * 8 == x.size * bits


def test_the_rules_have_the_specifications_limits():
    limits = {name: sizes_by_code(name)[[1, -1]].tolist() for name in ("mxfp4", "mxfp8", "mxfp8_e5m2")}
    assert limits == {"mxfp4": [0.5, 6], "mxfp8": [2**-9, 448], "mxfp8_e5m2": [2**-16, 57344]}


def test_mx_bytes():
    x = np.zeros(32, np.float32)
    x[:6] = [-28, 4, 1, 3, 10, 14]  # over a scale of 4: saturated, exact, and four ties
    packed = cl.Packed(x, cl.mxfp4)
    assert packed.scales.tolist() == [129] and packed.codes[:4].tolist() == [0x2F, 0x20, 0x64, 0]
    assert packed.scales.view(ml_dtypes.float8_e8m0fnu).astype(float) == 4


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8", "mxfp8_e5m2"])
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_a_special_value_spoils_its_own_mx_group(name, special):
    x = np.ones(64, np.float32)
    x[5] = special
    np.testing.assert_array_equal(cl.Packed(x, name).unpack(), [np.nan] * 32 + [1] * 32)


def test_integers_wrap_and_floats_saturate():
    assert cl.Packed(np.array([7, 8, -9, 300]), cl.int4).unpack().tolist() == [7, -8, 7, -4]
    assert cl.Packed(np.array([7.9, 8, -9, np.nan]), cl.int4).unpack().tolist() == [7, 7, -8, 0]


def test_other_libraries_types_name_formats():
    assert cl.int4 == ml_dtypes.int4 and cl.float4_e2m1 == np.dtype(ml_dtypes.float4_e2m1fn) == cl.float4_e2m1.numpy
    assert cl.float4_e2m1 == torch.float4_e2m1fn_x2 and cl.int4 != cl.int8
    x = np.array([[0.5, -6], [3, 1]], ml_dtypes.float4_e2m1fn)
    assert cl.Packed(x).codes.tolist() == [[0xF1], [0x25]]


def test_bytes_are_taken_where_they_lie():
    made = cl.Packed(torch.randn(4, 64), cl.mxfp4)
    codes, scales = made.codes.view(torch.float4_e2m1fn_x2), made.scales.view(torch.float8_e8m0fnu)
    taken = cl.Packed.from_bytes(cl.mxfp4, codes, scales)
    assert taken.shape == (4, 64) and taken.codes.data_ptr() == codes.data_ptr()
    assert torch.equal(taken.unpack(), made.unpack())


def test_views_and_assignment():
    x = awkward(np.random.default_rng(1), (3, 4, 48))
    packed, want = cl.Packed(x, cl.bfloat8_b), rounded(x, "bfloat8_b")
    for key in (1, (..., slice(16, None)), (slice(None), -1), (2, slice(1, 3), slice(-32, -16))):
        np.testing.assert_array_equal(packed[key].unpack(), want[key])
    packed[0, :, :16], packed[1] = np.full((4, 16), 3.0), packed[2]
    want[0, :, :16], want[1] = 3, want[2]
    np.testing.assert_array_equal(packed.unpack(), want)


BYTES = np.zeros((2, 16), np.uint8)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: cl.Packed(np.zeros(20), cl.bfloat8_b), "groups of 16"),
        (lambda: cl.Packed(np.zeros(()), cl.int4), "groups of 2"),
        (lambda: cl.Packed(np.zeros(16)), "float64 is not a storage format"),
        (lambda: cl.Packed([1, 2], cl.int4), "not a NumPy, torch or DLPack tensor"),
        (lambda: cl.Packed.from_bytes(cl.mxfp4, BYTES), "needs its scales"),
        (lambda: cl.Packed.from_bytes(cl.int4, BYTES, BYTES), "has no scales"),
        (lambda: cl.Packed.from_bytes(cl.mxfp4, BYTES, BYTES), r"must have shape \(2, 1\)"),
        (lambda: cl.Packed.from_bytes(cl.int4, BYTES.T), "contiguous"),
        (lambda: cl.Packed.from_bytes(cl.int4, BYTES.view(np.int32)), "array of bytes"),
        (lambda: cl.Packed.from_bytes(cl.mxfp4, BYTES, torch.zeros(2, 1, dtype=torch.uint8)), "one library"),
        (lambda: cl.Packed(np.zeros((2, 32)), cl.bfloat4_b)[:, 8:], "whole groups"),
        (lambda: cl.Packed(np.zeros((2, 32)), cl.bfloat4_b)[0, 0], "whole groups"),
    ],
)
def test_what_is_refused(action, message):
    with pytest.raises(cl.ArgumentError, match=message) as caught:
        action()
    assert caught.value.span.file == __file__
