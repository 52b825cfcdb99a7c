"""Finding the graph nodes after a matrix product that its kernel can do on the way out."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "div": "/", "pow": "**"}
_FUNCTIONS = ("tanh", "sigmoid", "relu", "silu", "gelu", "erf", "exp", "square", "abs")
_READERS = (
    *("item", "size", "getitem", "view", "reshape", "transpose", "permute", "t", "squeeze", "unsqueeze", "expand"),
    *("contiguous", "to", "neg", "sin", "cos", "linear", "addmm", "matmul", "layer_norm", "rms_norm", "softmax"),
)
_ROOTS = {0.5: "sqrt", -0.5: "rsqrt"}  # as torch takes these powers; they differ from `pow` at -inf and -0.0


@dataclass
class Epilogue:
    views: list[Node] = field(default_factory=list)  # which reshape the product, and come first
    steps: list[Node] = field(default_factory=list)  # the rest
    template: str = ""  # a formula, with a field for each of `scalars`
    scalars: list[Node] = field(default_factory=list)
    residual: Node | None = None


def example(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def name_of(node: Node) -> str:
    """A torch function's or method's name, or nothing for anything else. Anybody may name one of `torch.ops`."""
    if node.op == "call_method":
        return str(node.target)
    module = getattr(node.target, "__module__", None) or ""
    known = node.op == "call_function" and module.partition(".")[0] in ("torch", "_operator")
    return getattr(node.target, "__name__", "") if known and not module.startswith("torch._ops") else ""


def _is_idle_dropout(node: Node) -> bool:
    return name_of(node) == "dropout" and len(node.args) > 2 and node.args[2] is False


def _alike(a: object, b: object) -> bool:
    x, y = example(a), example(b)
    tensors = isinstance(x, torch.Tensor) and type(x) is type(y)
    return tensors and (x.dtype, x.device, str(x.shape)) == (y.dtype, y.device, str(y.shape))


def _spelled(node: Node, names: dict[Node, str], scalars: list[Node]) -> str | None:
    """The node as an expression over the named nodes and plain numbers, if it is one."""

    def operand(value: object) -> str | None:
        if isinstance(value, Node) and isinstance(example(value), torch.SymFloat):
            scalars.append(value)
            return f"({{{len(scalars) - 1}!r}})"
        if isinstance(value, Node):
            return names.get(value)
        return f"({value!r})" if type(value) in (int, float) else None

    name, args = name_of(node), node.args
    options = {
        key: value
        for key, value in node.kwargs.items()
        if (key, value) not in (("inplace", False), ("approximate", "none"))
    }
    if _is_idle_dropout(node):
        return operand(args[0])
    if name == "pow" and len(args) == 2 and isinstance(exponent := args[1], float):
        if exponent in _ROOTS:
            return f"{_ROOTS[exponent]}({operand(args[0])})"
        args = (args[0], int(exponent) if exponent in (2, 3) else exponent)
    operands = [operand(arg) for arg in args]
    if None in operands:
        return None
    if name == "gelu" and options == {"approximate": "tanh"}:
        return f"gelu({operands[0]}, approximate='tanh')"
    if name in _OPERATORS and len(args) == 2 and not options:
        return f"{operands[0]} {_OPERATORS[name]} {operands[1]}"
    return f"{name}({operands[0]})" if name in _FUNCTIONS and len(args) == 1 and not options else None


def _is_harmless(node: Node) -> bool:
    """Whether a product can be put off until after the node. The ways to write in place are too many to list."""
    name = name_of(node)
    if node.op in ("placeholder", "get_attr") or (name and isinstance(example(node), torch.SymInt | torch.SymFloat)):
        return True
    if "out" in node.kwargs or node.kwargs.get("inplace", False) is not False:
        return False
    if name in _FUNCTIONS:
        return all(arg is False for arg in node.args[1:])  # a second argument is `inplace`
    return name in _OPERATORS or name in _READERS or _is_idle_dropout(node)


def find_epilogue(product: Node) -> Epilogue:
    """The longest run after `product` that has one result, and that nothing in between could tell from the original."""
    views, source = [], product
    while len(source.users) == 1 and name_of(user := next(iter(source.users))) in ("view", "reshape"):
        if user.args[0] is not source or example(user).dtype != example(source).dtype:
            break
        views.append(source := user)
    best, names, lines = Epilogue(), {source: "x"}, list[str]()
    scalars: list[Node] = []
    node = product.next
    while node.op != "output" and _is_harmless(node):
        if not names.keys().isdisjoint(node.all_input_nodes):
            others = [arg for arg in node.args if not (isinstance(arg, Node) and arg in names)]
            adds = name_of(node) == "add" and not node.kwargs and len(others) == 1 and _alike(others[0], source)
            text = (
                next(names[n] for n in node.all_input_nodes if n in names) if adds else _spelled(node, names, scalars)
            )
            if text is None or not _alike(node, source):
                break
            names[node] = f"v{len(names)}"
            lines.append(f"{names[node]} = {text}")
            if all(user in names for inner in names if inner is not node for user in inner.users):
                template = "; ".join([*lines, f"x = {names[node]}"])
                residual = others[0] if adds and isinstance(others[0], Node) else None
                best = Epilogue(views, list(names)[1:], template, list(scalars), residual)
            if adds:
                break
        node = node.next
    return best
