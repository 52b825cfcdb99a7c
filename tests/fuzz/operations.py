"""Calls of `corelane.ops` at the sizes of real models, which reach tiles that the other generators do not."""

import math
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

from corelane import ops
from corelane.codegen.tensix.chips import CHIPS
from corelane.runtime.driver.session import PROCESS
from corelane.tile.functions import JITFunction
from fuzz.cases import Array, Case, listed
from fuzz.choices import Choices

SIZES = (1, 2, 3, 5, 16, 17, 33, 64, 100, 130, 256, 300, 520, 768, 1100, 0)
TOLERANCE = {"float32": 2e-5, "float64": 1e-12, "float16": 3e-3, "bfloat16": 2e-2}  # of the largest result
ACTIVATIONS = {None: lambda x: x, "relu": F.relu, "gelu": F.gelu, "silu": F.silu, "tanh": torch.tanh}


def _attention(q, k, v, causal, mask=None):
    """Spelled out, since torch's has its own ideas about empty tensors. A query that sees no key gives zeros."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[3]) + (0 if mask is None else mask)
    if causal:
        scores[..., ~torch.ones(scores.shape[2:], dtype=torch.bool).tril(k.shape[2] - q.shape[2])] = -math.inf
    return scores.softmax(-1).nan_to_num() @ v


MODEL = SimpleNamespace(
    matmul=torch.matmul,
    linear=lambda x, w, b, activation, residual=0: ACTIVATIONS[activation](F.linear(x, w, b)) + residual,
    softmax=torch.softmax,
    layer_norm=lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b),
    rms_norm=lambda x, w: F.rms_norm(x, x.shape[-1:], w, 1e-6),
    gelu=lambda x, approximate: F.gelu(x, approximate=approximate),
    attention=_attention,
)


class OperationCase(Case):
    def check(self, target, **settings):
        memories, arrays = self.values()
        for memory in memories.values():
            memory /= 8
        wide = [torch.from_numpy(array.astype(np.float64)) for array in arrays]
        wanted = self.scope(self.source, ops=MODEL)["kernel"](*wide).numpy()
        with ExitStack() as patches:  # the operations take no settings, and keep the kernels that they first compiled
            patches.enter_context(mock.patch.object(PROCESS, "defaults", replace(PROCESS.defaults, target=target)))
            for module in (ops.flash_attention, ops.pointwise, ops.products, ops.rows):
                for name, kernel in vars(module).items():
                    if isinstance(kernel, JITFunction):
                        patches.enter_context(mock.patch.object(module, name, kernel.using(**settings)))
            got = self.scope(self.source, ops=ops)["kernel"](*arrays)
        assert (got.shape, got.dtype) == (wanted.shape, arrays[0].dtype), (got.shape, got.dtype)
        tolerance = max(TOLERANCE[got.dtype.name], 2e-2 * (target in CHIPS))
        np.testing.assert_allclose(got.astype(np.float64), wanted, 0, tolerance * np.abs(wanted).max(initial=1))


class Writer:
    def __init__(self, draw):
        self.draw, self.dtype, self.arrays = draw, draw.pick(*TOLERANCE, "float32", "bfloat16"), []

    def size(self, most=2000, least=0):
        return self.draw.pick(*(size for size in SIZES if least <= size <= most))

    def tensor(self, *shape):
        axes = range(len(shape))
        order = tuple(self.draw.shuffled(axes)) if self.draw.chance(0.3) else ()
        steps = tuple(self.draw.pick(1, 2) for _ in axes) if self.draw.chance(0.2) else ()
        self.arrays.append(Array(f"t{len(self.arrays)}", self.dtype, shape, order, steps))
        return self.arrays[-1].name

    def optional(self, *shape):
        return self.tensor(*shape) if self.draw.chance(0.6) else None

    def rows(self):
        return (*self.draw.pick((), (1,), (3,)), self.draw.pick(1, self.size(300)))

    def matmul(self):
        rows, k = self.rows(), self.size()
        return f"matmul({self.tensor(*rows, k)}, {self.tensor(*self.draw.pick((), rows[:-1]), k, self.size())})"

    def linear(self):
        rows, k, n = self.rows(), self.size(), self.size()
        operands = listed([self.tensor(*rows, k), self.tensor(n, k), self.optional(n)])
        residual = f", residual={self.tensor(*rows, n)}" if self.draw.chance(0.4) else ""
        return f"linear({operands}, activation={self.draw.pick(*ACTIVATIONS)!r}{residual})"

    def softmax(self):
        return f"softmax({self.tensor(*self.rows(), self.size() * self.draw.pick(1, 9))} * 8, {self.draw.pick(-1, 0)})"

    def norm(self):
        n = self.size(least=1) * self.draw.pick(1, 9)
        operands = f"{self.tensor(*self.rows(), n)}, {self.optional(n)}"
        return f"layer_norm({operands}, {self.optional(n)})" if self.draw.chance(0.5) else f"rms_norm({operands})"

    def gelu(self):
        return f"gelu({self.tensor(*self.rows(), self.size())} * 4, {self.draw.pick('none', 'tanh')!r})"

    def attention(self):
        batch, heads, group = self.draw.between(1, 2), self.draw.between(1, 2), self.draw.between(1, 3)
        length, past, dim = self.draw.pick(1, self.size(300)), self.size(520), self.size(256, least=1)
        q, k = self.tensor(batch, heads * group, length, dim), self.tensor(batch, heads, past, dim)
        v = self.tensor(batch, heads, past, self.draw.pick(dim, dim, self.size(130, least=1)))
        mask = self.tensor(self.draw.pick(1, length), past) if self.draw.chance(0.3) else None
        return f"attention({q} * 4, {k}, {v}, causal={self.draw.chance(0.5)}, mask={mask})"


def write(draw):
    writer = Writer(draw)
    call = draw.pick(writer.gelu, writer.softmax, writer.norm, writer.matmul, *[writer.linear, writer.attention] * 2)()
    return f"def kernel({listed(array.name for array in writer.arrays)}):\n    return ops.{call}\n", (*writer.arrays,)


def random_case(seed):
    return OperationCase.written(write, Choices(seed))
