"""Pattern matching: finding the nodes of a graph that one of our operations can stand in for."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node

from corelane.pytorch.nodes import alike, example, is_harmless, name_of
from corelane.pytorch.routes import ROUTES, Replacement


class Match(NamedTuple):
    route: Replacement
    nodes: list[Node]  # in the graph's order. Only the last is used by others
    arguments: dict[str, Any]  # of the route


def _operands(node: Node, name: str, count: int) -> tuple[Any, ...]:
    """The node's arguments, if it calls that function with so many and nothing else."""
    return node.args if name_of(node) == name and len(node.args) == count and not node.kwargs else ()


def _other(node: Node, name: str, operand: Node) -> Any:
    """What the node adds to the operand, or multiplies it by."""
    pair = _operands(node, name, 2)
    return pair[pair[0] is operand] if pair else None


def _only_users(node: Node) -> Iterator[Node]:
    while len(node.users) == 1:
        yield (node := next(iter(node.users)))


def _converted(node: Node) -> Any:
    """The tensor that the node copies with no loss, perhaps to a wider type, if it does no more."""
    if name_of(node) not in ("to", "float", "type_as"):
        return None
    before, after = example(node.args[0]), example(node)
    keeps = before.device == after.device and torch.promote_types(before.dtype, after.dtype) is after.dtype
    return node.args[0] if keeps else None


def _is_row_mean(node: Node, source: Node) -> bool:
    options = dict(zip(("input", "dim", "keepdim"), node.args, strict=False), **node.kwargs)
    last_axes = [axis for n in (-1, example(source).ndim - 1) for axis in (n, (n,), [n])]
    return name_of(node) == "mean" and any(options == {"input": source, "dim": n, "keepdim": True} for n in last_axes)


def _weighting(normed: Node) -> tuple[list[Node], Any]:
    """The nodes that go on to multiply each row by one vector, and that vector."""
    nodes, x = [normed], example(normed)
    for user in _only_users(normed):
        row = example(weight := _other(user, "mul", nodes[-1]))
        if isinstance(row, Tensor) and weight not in nodes and row.device == x.device and alike(user, normed):
            fits = (row.dtype, str(row.shape)) == (x.dtype, str(x.shape[-1:]))
            return ([*nodes[1:], user], weight) if fits else ([], None)
        if _converted(user) is not nodes[-1] or not alike(user, normed):
            break
        nodes.append(user)
    return [], None


def _spelled_rms_norm(square: Node) -> Match | None:
    """`x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)`, where the `x` that is squared may have been widened."""
    x: Any = square.args[0] if square.args else None
    spellings = {"pow": (x, 2), "mul": (x, x), "square": (x,)}
    if square.kwargs or spellings.get(name_of(square)) != square.args or not alike(x, square):
        return None
    users = list(islice(_only_users(square), 4))
    if example(x).dtype not in (torch.float32, torch.float64) or len(users) < 4:  # torch's narrower squares overflow
        return None
    mean, shifted, root, normed = users
    eps, source = _other(shifted, "add", mean), _other(normed, "mul", root)
    if not (_is_row_mean(mean, square) and isinstance(example(eps), float | torch.SymFloat)):
        return None
    if not (_operands(root, "rsqrt", 1) and source and source in (x, _converted(x)) and alike(normed, x)):
        return None
    rest, weight = _weighting(normed)
    nodes, node = [square, *users, *rest], square if source is x else x
    while node is not nodes[-1]:
        if not is_harmless(node := node.next):
            return None
    own = [x] if source is not x and len(x.users) == 1 else []
    arguments = {"input": x, "normalized_shape": (-1,), "weight": weight, "eps": eps}
    return Match(ROUTES[F.rms_norm], [*own, *nodes], arguments)


def _call(node: Node) -> Match | None:
    route = ROUTES.get(node.target) if node.op == "call_function" or name_of(node) else None
    if route is None:
        return None
    try:
        return Match(route, [node], inspect.signature(route.run).bind(*node.args, **node.kwargs).arguments)
    except TypeError:  # it has arguments that the route does not know
        return None


def match_at(node: Node) -> Match | None:
    """The operation that starts at the node, if it has plain tensors and all its floats are of the result's type."""
    match = _call(node) or _spelled_rms_norm(node)
    if match is None or not isinstance(result := example(match.nodes[-1]), Tensor) or not result.is_floating_point():
        return None
    operands = [x for x in map(example, match.arguments.values()) if isinstance(x, Tensor)]
    for x in (result, *operands):
        if type(x) is not FakeTensor or x.layout != torch.strided or x.device.type not in ("cpu", "cuda"):
            return None
    converts = match.arguments.get("dtype") is not None
    return match if converts or all(x.dtype == result.dtype for x in operands if x.is_floating_point()) else None
