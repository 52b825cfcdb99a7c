"""Finding the graph nodes after a matrix product that its kernel can do on the way out."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch.fx import Node

from corelane.pytorch.nodes import FUNCTIONS, OPERATORS, alike, example, is_harmless, is_idle_dropout, name_of

_ROOTS = {0.5: "sqrt", -0.5: "rsqrt"}  # as torch takes these powers; they differ from `pow` at -inf and -0.0


@dataclass
class Epilogue:
    views: list[Node] = field(default_factory=list)  # which reshape the product, and come first
    steps: list[Node] = field(default_factory=list)  # the rest
    template: str = ""  # a formula, with a field for each of `scalars`
    scalars: list[Node] = field(default_factory=list)
    residual: Node | None = None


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
    if is_idle_dropout(node):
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
    if name in OPERATORS and len(args) == 2 and not options:
        return f"{operands[0]} {OPERATORS[name]} {operands[1]}"
    return f"{name}({operands[0]})" if name in FUNCTIONS and len(args) == 1 and not options else None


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
    while node.op != "output" and is_harmless(node):
        if not names.keys().isdisjoint(node.all_input_nodes):
            others = [arg for arg in node.args if not (isinstance(arg, Node) and arg in names)]
            adds = name_of(node) == "add" and (len(node.args), len(others), len(node.kwargs)) == (2, 1, 0)
            adds = adds and alike(others[0], source)
            text = (
                next(names[n] for n in node.all_input_nodes if n in names) if adds else _spelled(node, names, scalars)
            )
            if text is None or not alike(node, source):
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
