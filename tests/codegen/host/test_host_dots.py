"""Products on dot-product instructions: those of this processor, and models of the rest."""

import random
from contextlib import nullcontext
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from blockwise import blockwise, poisoned
from dot_models import modelled

import corelane as cl
from corelane.codegen.host import compiler
from corelane.codegen.host.cpu import find_cpu

pytestmark = pytest.mark.skipif(not find_cpu().is_x86, reason="the instructions are x86's")
BF16 = ml_dtypes.bfloat16
PAIRS = [(BF16, BF16), (np.int8, np.int8), (BF16, BF16), (np.uint8, np.int8), (np.int8, np.uint8), (np.uint8, np.uint8)]
PAIRS += [(np.int16, np.int8)]
MODELS = {"model of amx": ("amx",), "model of vectors": ("bf16", "vnni")}
WAYS = ["native", "sse2", *["avx512", "avx512_bf16"] * ("bf16" in find_cpu().dots), *MODELS]


@cl.kernel(grid=(2, 2), check=False)
def product(a, b, out, bm, bn, bk):
    steps, mine = cl.cdiv(a.shape[1], bk), cl.distribute(out, (bm, bn))
    left, top = cl.CircularBuffer((bm, bk), a.dtype), cl.CircularBuffer((bk, bn), b.dtype)
    done = cl.CircularBuffer((bm, bn), out.dtype)

    @cl.datamovement
    def move():
        for i, j in mine:
            for k in range(steps):
                with left.reserve() as p, top.reserve() as q:
                    cl.shared_load(a.block(i, k), p, across="row")
                    cl.shared_load(b.block(k, j), q, across="column")
            with done.wait() as result:
                cl.copy(result, out.block(i, j)).wait()

    @cl.compute
    def multiply():
        for _ in mine:
            total = cl.zeros((bm, bn), out.dtype)
            for _ in range(steps):
                with left.wait() as p, top.wait() as q:
                    total += p @ q
            with done.reserve() as result:
                result.store(total)


def processor(way):
    """A context for launches, and their settings."""
    return (modelled(*MODELS[way]), {"threads": 1}) if way in MODELS else (nullcontext(), {"cpu": way})


def operand(rng, shape, dtype):
    """Integers over their whole range, and floats whose sums are exact in any order."""
    low, high = (-8, 8) if dtype is BF16 else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    values = np.random.default_rng(rng.randrange(1000)).integers(low, high + 1, (shape[0], 2 * shape[1])).astype(dtype)
    dense = np.ascontiguousarray(values[:, ::2])
    return rng.choice([dense, dense, np.asfortranarray(dense), np.asfortranarray(dense), values[:, ::2], dense[::-1]])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (0, *range(2, 21)))])
def test_any_shape_and_layout(seed, way):
    rng, (context, settings) = random.Random(seed), processor(way)
    (m, n, k), types = (rng.randrange(1, 150) for _ in range(3)), PAIRS[seed % len(PAIRS)]
    a, b = operand(rng, (m, k), types[0]), operand(rng, (k, n), types[1])
    out = poisoned((m, n), np.float32 if types[0] is BF16 else np.int32)
    with context:
        product.using(**settings)(a, b, out, *(rng.choice([9, 16, 32, 37, 48, 64, 70, 128]) for _ in range(3)))
    np.testing.assert_array_equal(out, np.einsum("ik,kj->ij", a.astype(np.int64), b.astype(np.int64)).astype(out.dtype))


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_padding_spreads_no_nan_and_a_narrow_result_is_rounded_once(way):
    (context, settings), rng = processor(way), random.Random(0)
    a, b = (np.ascontiguousarray(operand(rng, (40, 67), BF16)) for _ in range(2))
    a[3, 66], b[5, 0] = np.inf, np.nan
    with context as tiles:
        blockwise(lambda a: a @ a.T, np.full((64, 128), np.nan, BF16), shape=(64, 64), **settings)  # soils the scratch
        got = blockwise(lambda a, b: a @ b.T, a, b, shape=(40, 40), dtype=BF16, **settings)
    with np.errstate(invalid="ignore"):
        wanted = np.einsum("ik,jk->ij", a.astype(np.float32), b.astype(np.float32)).astype(BF16)
    np.testing.assert_array_equal(got.astype(np.float32), wanted.astype(np.float32))
    assert way != "model of amx" or tiles.products


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "dots", "dtype", "instruction"),
    [
        ("sapphirerapids", 64, ("amx", "bf16", "vnni"), BF16, "tdpbf16ps"),
        ("sapphirerapids", 64, ("amx", "bf16", "vnni"), np.int8, "tdpbssd"),
        ("znver4", 64, ("bf16", "vnni"), BF16, "vdpbf16ps"),
        ("cascadelake", 64, ("vnni",), np.int8, "vpdpbusd"),
        ("alderlake", 32, ("vnni",), np.int8, "{vex}\tvpdpbusd"),
        ("skylake-avx512", 64, (), np.int8, "vpmaddwd"),
    ],
)
def test_code_for_other_processors_has_their_instructions(name, size, dots, dtype, instruction):
    cpu = replace(find_cpu(), name=name, features="", vector_bytes=size, registers=size // 2, dots=dots)
    a, out = np.ones((100, 100), dtype), np.ones((100, 100), np.float32 if dtype is BF16 else np.int32)
    kernel = product.lower(a, a.T, out, 40, 72, 70).compiled.job().kernel
    assert instruction in compiler.compile_kernel(kernel, frozenset(), cpu, listings=True).files["s"].decode()
