"""What can be known of a graph's nodes. Each question has a safe answer, which a node that is not known gets."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "div": "/", "pow": "**"}
FUNCTIONS = ("tanh", "sigmoid", "relu", "silu", "gelu", "erf", "exp", "square", "abs")
_READERS = (
    *("item", "size", "getitem", "view", "reshape", "transpose", "permute", "t", "squeeze", "unsqueeze", "expand"),
    *("contiguous", "to", "neg", "sin", "cos", "linear", "addmm", "matmul", "layer_norm", "rms_norm", "softmax"),
    *("float", "type_as", "mean", "rsqrt"),
)
_MODULES = ("torch", "torch._tensor", "torch._C._nn", "torch.nn.functional", "_operator")


def example(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def name_of(node: Node) -> str:
    """The name of a tensor's method or one of torch's own functions, or else nothing: others may use the same names."""
    if node.op == "call_method":
        return str(node.target) if isinstance(example(node.args[0]), torch.Tensor) else ""
    known = node.op == "call_function" and getattr(node.target, "__module__", None) in _MODULES
    return getattr(node.target, "__name__", "") if known else ""


def alike(a: object, b: object) -> bool:
    x, y = example(a), example(b)
    tensors = isinstance(x, torch.Tensor) and type(x) is type(y)
    return tensors and (x.dtype, x.device, str(x.shape)) == (y.dtype, y.device, str(y.shape))


def is_idle_dropout(node: Node) -> bool:
    return name_of(node) == "dropout" and len(node.args) > 2 and node.args[2] is False


def is_harmless(node: Node) -> bool:
    """Whether earlier work can be put off until after the node. The ways to write in place are too many to list."""
    name = name_of(node)
    if node.op in ("placeholder", "get_attr") or (name and isinstance(example(node), torch.SymInt | torch.SymFloat)):
        return True
    if "out" in node.kwargs or node.kwargs.get("inplace", False) is not False:
        return False
    if name in FUNCTIONS:
        return all(arg is False for arg in node.args[1:])  # a second argument is `inplace`
    return name in OPERATORS or name in _READERS or is_idle_dropout(node)


def reshaped_in_place(graph: Graph) -> set[int]:
    """The ids of the examples that `t_`, `out=` and their like may have changed, and that no longer fit their nodes."""
    reshaped: list[object] = []
    for node in graph.nodes:
        name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]  # an overload's name follows
        operator = getattr(torch.ops.aten, name, None) if node.op.startswith("call") and name.endswith("_") else None
        overloads = operator.overloads() if isinstance(operator, torch._ops.OpOverloadPacket) else ()  # type: ignore[no-untyped-call]
        if any(torch.Tag.inplace_view in getattr(operator, overload).tags for overload in overloads):
            reshaped += node.all_input_nodes[:1]
        map_arg(node.kwargs.get("out"), reshaped.append)
    return {id(example(node)) for node in reshaped}
