"""ttnn's host calls for the parts of a model around its kernels: layers, comparisons, sorting and gathering."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from corelane.compat.ttnn.operations import activated, lifted
from corelane.compat.ttnn.tensors import Tensor


def _in_float32(function: Any) -> Callable[..., Tensor]:
    """The result is rounded once, to the first operand's type."""

    def wide(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) else value

    def operation(*operands: Any, **keywords: Any) -> Any:
        result = function(*map(wide, operands), **{name: wide(value) for name, value in keywords.items()})
        return result.to(operands[0].dtype)

    return lifted(operation)


def _linear(
    a: Any, b: Any, bias: Any = 0, transpose_a: bool = False, transpose_b: bool = False, activation: Any = None
) -> Any:
    product = (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)
    return activated(product + (0 if bias is None else bias), activation)


def _rms_norm(x: Any, epsilon: float = 1e-12, weight: Any = None, bias: Any = None) -> Any:
    x = functional.rms_norm(x, x.shape[-1:], eps=epsilon)
    # A gain or a bias is the first row of its tiles, or is folded into rows of 32.
    weight, bias = (None if each is None else each.flatten()[: x.shape[-1]] for each in (weight, bias))
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)


def _attention(q: Any, k: Any, v: Any, attn_mask: Any = None, is_causal: bool = True, scale: Any = None) -> Any:
    return functional.scaled_dot_product_attention(
        q, k, v, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=True
    )


def _comparison(compare: Any) -> Callable[..., Tensor]:
    """It gives 1 or 0, in the first operand's type."""
    return lifted(lambda a, b: compare(a.double(), b).to(a.dtype))


def _with_indices(choose: Callable[..., Any]) -> Callable[..., tuple[Tensor, Tensor]]:
    values = lifted(lambda *args, **kwargs: choose(*args, **kwargs)[0])
    indices = lifted(lambda *args, **kwargs: choose(*args, **kwargs)[1].to(torch.uint32))
    return lambda *args, **kwargs: (values(*args, **kwargs), indices(*args, **kwargs))


def embedding(input_tensor: Tensor, weight: Tensor, layout: Any = None, **settings: Any) -> Tensor:
    result = lifted(lambda table, ids: table[ids.long()])(weight, input_tensor, **settings)
    result.layout = layout or weight.layout
    return result


linear, rms_norm, scaled_dot_product_attention = map(_in_float32, (_linear, _rms_norm, _attention))
layer_norm = _in_float32(lambda x, **settings: _rms_norm(x - x.mean(-1, keepdim=True), **settings))
softplus, addcmul = _in_float32(functional.softplus), _in_float32(torch.addcmul)
floor, ceil, sin, cos, square, clamp = map(
    lifted, (torch.floor, torch.ceil, torch.sin, torch.cos, torch.square, torch.clamp)
)
eq, ne, lt, le, gt, ge = map(_comparison, (torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge))
pow = lifted(torch.pow)
where = lifted(lambda condition, yes, no: torch.where(condition != 0, yes, no))
gather = lifted(lambda x, dim, index: x.gather(dim, index.long()))
sort = _with_indices(
    lambda x, dim=-1, descending=False, stable=True: x.sort(dim=dim, descending=descending, stable=True)
)
topk = _with_indices(torch.topk)
