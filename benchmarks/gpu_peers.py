"""Triton kernels to compare with."""

from functools import partial

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def _gemm(a, b, c, m, n, k, bm: tl.constexpr, bn: tl.constexpr, bk: tl.constexpr):
    band = 16 * (n // bn)
    for tile in range(tl.program_id(0), (m // bm) * (n // bn), tl.num_programs(0)):
        row, column = (tile // band * 16 + tile % 16) * bm, tile % band // 16 * bn
        acc = tl.zeros((bm, bn), tl.float32)
        for step in range(k // bk):
            acc = tl.dot(a.load([row, step * bk]), b.load([step * bk, column]), acc)
        c.store([row, column], acc.to(tl.bfloat16))


def triton_gemms(a, b, c):
    """A TMA GEMM, persistent and not. The rows must be a multiple of 2048."""
    (m, k), n = a.shape, b.shape[1]
    maps = [TensorDescriptor.from_tensor(t, box) for t, box in ((a, [128, 64]), (b, [64, 256]), (c, [128, 256]))]
    for blocks in (torch.cuda.get_device_properties().multi_processor_count, m // 128 * (n // 256)):
        yield partial(_gemm[(blocks,)], *maps, m, n, k, 128, 256, 64, num_warps=8, num_stages=3)


@triton.jit
def _add(a, b, out, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + at, tl.load(a + at) + tl.load(b + at))


def triton_add(a, b, out):
    _add[(a.numel() // 1024,)](a, b, out, 1024)
