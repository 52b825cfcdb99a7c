"""The torch functions that `corelane.ops` can stand in for. Each route takes its function's own arguments."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from corelane import ops
from corelane.ops.products import affine


class Declined(Exception):
    """This call is left to torch, for the reason given."""


def _unless(condition: object, reason: str) -> None:
    if condition:
        raise Declined(reason)


def _linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, formula: str = "", residual: Any = None
) -> Any:
    _unless(weight.ndim != 2, "the weight is a vector")
    residual = None if residual is None else residual.reshape(*input.shape[:-1], weight.shape[0])
    return affine(input, weight.T, bias, formula, residual)


def _addmm(
    input: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    formula: str = "",
    residual: Any = None,
) -> Any:
    _unless(alpha != 1 or beta != 1, "it has a factor")
    residual = None if residual is None else residual.reshape(mat1.shape[0], mat2.shape[1])
    return affine(mat1, mat2, input, formula, residual)


def _matmul(input: Tensor, other: Tensor) -> Any:
    return ops.matmul(input, other)


def _softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Any:
    _unless(dim is None or not isinstance(_stacklevel, int), "its dimension is implicit, or its type is positional")
    return ops.softmax(input if dtype is None else input.to(dtype), dim or 0)


def _layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    _unless(len(normalized_shape) != 1, "it spans several dimensions")
    return ops.layer_norm(input, weight, bias, eps)


def _rms_norm(input: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Any:
    _unless(len(normalized_shape) != 1, "it spans several dimensions")
    wide = torch.float64 if input.dtype is torch.float64 else torch.float32
    return ops.rms_norm(input, weight, torch.finfo(wide).eps if eps is None else eps)


def _gelu(input: Tensor, approximate: str = "none") -> Any:
    return ops.gelu(input, approximate)


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    _unless(max_norm is not None, "it renormalises its table")
    return ops.embedding(input, weight)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    _unless(dropout_p, "it has dropout")
    _unless(is_causal and query.shape[-2] > key.shape[-2], "it is causal with more queries than keys")
    if is_causal and key.shape[-2] > query.shape[-2]:  # torch's queries are the first positions, and ours the last
        _unless(attn_mask is not None, "it is both causal and masked")
        key, value = key[..., : query.shape[-2], :], value[..., : query.shape[-2], :]
    return ops.attention(query, key, value, causal=is_causal, scale=scale, mask=attn_mask)


def _product_work(left: int) -> Callable[[Sequence[Tensor], Tensor], int]:
    return lambda tensors, out: 2 * out.numel() * tensors[left].shape[-1]


def _attention_work(tensors: Sequence[Tensor], out: Tensor) -> int:
    return 2 * tensors[1].shape[-2] * (tensors[0].numel() + out.numel())


def _per_element(count: int) -> Callable[[Sequence[Tensor], Tensor], int]:
    return lambda tensors, out: count * out.numel()


class Replacement(NamedTuple):
    name: str
    run: Callable[..., Any]
    work: Callable[[Sequence[Tensor], Tensor], int]  # operations, from the tensor arguments and the result
    has_epilogue: bool = False  # it takes `formula` and `residual`


_SPELLINGS: list[tuple[Replacement, tuple[object, ...]]] = [
    (Replacement("linear", _linear, _product_work(0), True), (F.linear,)),
    (Replacement("linear", _addmm, _product_work(1), True), (torch.addmm, "addmm")),
    (
        Replacement("matmul", _matmul, _product_work(0)),
        (operator.matmul, torch.matmul, torch.mm, torch.bmm, "matmul", "mm", "bmm"),
    ),
    (Replacement("softmax", _softmax, _per_element(5)), (F.softmax, torch.softmax, "softmax")),
    (Replacement("layer_norm", _layer_norm, _per_element(7)), (F.layer_norm,)),
    (Replacement("rms_norm", _rms_norm, _per_element(4)), (F.rms_norm, torch.rms_norm)),
    (Replacement("gelu", _gelu, _per_element(1)), (F.gelu,)),
    (Replacement("embedding", _embedding, _per_element(0)), (F.embedding,)),
    (Replacement("attention", _attention, _attention_work), (F.scaled_dot_product_attention,)),
]
ROUTES = {target: route for route, targets in _SPELLINGS for target in targets}
"""By a graph node's target: a function, or a method's name."""
