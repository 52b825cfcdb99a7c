"""Reaching definitions: the variables that are as good as SSA values, and the expressions that they stand for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from corelane.dataflow import ir
from corelane.dataflow.ir import walk


def mutable_variables(body: ir.Body) -> set[ir.Var]:
    """Those that are read outside the scope of a definition, or defined again inside it. That scope is the rest of the
    body, or for an index, its loop. Any other variable has one value wherever it is in scope.
    """
    assigned, found, in_scope = set(walk.assigned(body)), set[ir.Var](), set[ir.Var]()

    def scan(inner: ir.Body) -> None:
        added: list[ir.Var] = []
        for s in inner:
            found.update(var for var in walk.variables_read(s) if var in assigned and var not in in_scope)
            found.update(in_scope.intersection(walk.defined(s)))
            in_scope.update(fresh := [var for var in walk.defined(s) if var not in in_scope])
            for each in walk.bodies(s):
                scan(each)
            (in_scope.difference_update if walk.bodies(s) else added.extend)(fresh)
        in_scope.difference_update(added)

    scan(body)
    return found


class Definitions:
    def __init__(self, body: ir.Body, constant: Collection[ir.Tensor] = ()) -> None:
        """A load from a `constant` tensor counts as a function of its indices."""
        self._constant = constant
        self.counts, self.mutable = Counter(walk.assigned(body)), mutable_variables(body)
        assignments = (s for s in walk.statements(body) if isinstance(s, ir.Assign) and self.is_single(s.var))
        self.values = {s.var: s.value for s in assignments}
        self.formulas: dict[ir.Var, ir.Expr] = {}  # the values that could be evaluated again at any use
        self._sizes: dict[ir.Var, int] = {}
        for var, value in self.values.items():
            if (size := walk.tree_size(value, self._sizes)) <= walk.LARGEST_TREE and self.is_invariant(value):
                self.formulas[var], self._sizes[var] = value, size + 1

    def is_single(self, var: ir.Var) -> bool:
        """Whether one statement defines it, and all its reads are in that scope."""
        return self.counts[var] == 1 and var not in self.mutable

    def is_invariant(self, node: object) -> bool:
        """Whether expressions keep their values for as long as their variables are in scope."""
        leaves = walk.find(node, (ir.Var, ir.Load, ir.SlotNumber))
        varying = (leaf for leaf in leaves if not isinstance(leaf, ir.Load) or leaf.memory not in self._constant)
        return all(isinstance(leaf, ir.Var) and leaf not in self.mutable for leaf in varying)

    def is_small(self, node: ir.Expr) -> bool:
        """Whether `expanded` gives a tree that later analyses can afford to walk."""
        return walk.tree_size(node, self._sizes) <= walk.LARGEST_TREE

    def expanded(self, node: walk.T) -> walk.T:
        """With the formulas in place of their variables."""
        return walk.rewrite(
            node, lambda x: self.expanded(self.formulas[x]) if isinstance(x, ir.Var) and x in self.formulas else None
        )

    def depends_only_on(self, node: object, given: set[ir.Var]) -> bool:
        """Whether expressions are functions of the core, these variables and those that nothing defines."""
        node = self.expanded(node)
        return self.is_invariant(node) and given.issuperset(walk.variables(node) & self.counts.keys())
