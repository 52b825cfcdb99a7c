"""The storage formats' rules in float64, from their specifications. They share no code or method with the compiler."""

import numpy as np

GROUPS = {"int4": 2, "uint4": 2, "float4_e2m1": 2, "bfloat8_b": 16, "bfloat4_b": 16}
GROUPS |= dict.fromkeys(("mxfp8", "mxfp8_e5m2", "mxfp4"), 32)
ELEMENTS = {"float4_e2m1": (2, 1, 0), "mxfp4": (2, 1, 0), "mxfp8": (4, 3, 1), "mxfp8_e5m2": (5, 2, 4)}
"""Bits of exponent, bits of mantissa, and how many of the last codes are no finite number."""


def sizes_by_code(name):
    exponent_bits, mantissa_bits, special = ELEMENTS[name]
    exponents, mantissas = np.divmod(np.arange(2 ** (exponent_bits + mantissa_bits) - special), 2**mantissa_bits)
    bias = 2 ** (exponent_bits - 1) - 1
    return ((exponents > 0) + mantissas / 2**mantissa_bits) * 2.0 ** (np.maximum(exponents, 1) - bias)


def _nearest(x, sizes):
    """Ties go to the even code, and what is too large to the largest."""
    above = np.searchsorted(sizes, abs(x)).clip(1, len(sizes) - 1)
    down, up = abs(x) - sizes[above - 1], sizes[above] - abs(x)
    return np.copysign(sizes[above - ((down < up) | ((down == up) & (above % 2 == 1)))], x)


def rounded(values, name):
    """What finite float32 values are once they are stored in a format."""
    x = np.asarray(values, np.float32).astype(np.float64)
    if "int" in name:
        return np.trunc(x).clip(*((0, 15) if name == "uint4" else (-8, 7)))
    if name == "float4_e2m1":
        return _nearest(x, sizes_by_code(name))
    groups = x.reshape(-1, GROUPS[name])
    top = np.floor(np.log2(np.maximum(abs(groups).max(1, keepdims=True), 2.0**-200)))
    if name in ELEMENTS:  # section 6.3 of the OCP's Microscaling Formats specification, version 1.0
        sizes = sizes_by_code(name)
        scale = 2.0 ** (top - np.floor(np.log2(sizes[-1]))).clip(-127, 127)
        return (_nearest(groups / scale, sizes) * scale).reshape(x.shape)
    digits = int(name[6]) - 1
    cut = np.floor(np.where(abs(groups) < 2.0**-126, 0, abs(groups)) / 2.0 ** (top - 23)) / 2.0 ** (24 - digits)
    return (np.copysign(np.rint(cut).clip(0, 2**digits - 1), groups) * 2.0 ** (top + 1 - digits)).reshape(x.shape)


def awkward(rng, shape, span=20):
    """Rows of many sizes, with many ties, zeros and lone large values."""
    x = rng.standard_normal(shape)
    x = np.where(rng.random((*shape[:-1], 1)) < 0.5, np.round(x * 16) / 16, x) * (rng.random(shape) < 0.9)
    x *= np.where(rng.random(shape) < 0.03, 2.0 ** rng.integers(1, 12, shape), 1)
    return (x * 2.0 ** (rng.integers(-span, span + 1, (*shape[:-1], 1)) * (rng.random((*shape[:-1], 1)) < 0.5))).astype(
        "f"
    )
