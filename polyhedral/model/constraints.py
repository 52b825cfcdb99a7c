"""The IR's expressions, loops and accesses as constraints in isl's notation.

Whatever is not affine becomes an unconstrained symbol, so every relation made here contains the true one.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import bool_, int64
from corelane.polyhedral.model.accesses import BlockProgram, Guard, Nest, NestAccess, NestLoop
from corelane.polyhedral.model.relations import Relation

_KEYWORDS = {"and", "ceil", "ceild", "exists", "false", "floor", "floord", "implies", "infinity", "infty", "max"}
_KEYWORDS |= {"min", "mod", "nan", "not", "or", "rat", "true"}
_COMPARISONS = {"eq": ("=", "!="), "ne": ("!=", "="), "lt": ("<", ">="), "le": ("<=", ">")}  # and their opposites
_MOST_CASES = 256  # isl multiplies a formula's alternatives out as it reads it, and cannot be stopped meanwhile


@dataclass(frozen=True)
class Instance:
    """One execution of a statement. Two instances differ in the variables that are their `own`, and share the rest."""

    mark: str
    own: Collection[ir.Var]
    shared: Collection[ir.Var]


class Formula(NamedTuple):
    text: str
    cases: int = 1  # how many conjunctions it multiplies out to


def _all(*parts: Formula) -> Formula:
    return Formula(f"({' and '.join(part.text for part in parts)})", math.prod(part.cases for part in parts))


def _any(*parts: Formula) -> Formula:
    return Formula(f"({' or '.join(part.text for part in parts) or '0 = 1'})", max(sum(p.cases for p in parts), 1))


class System:
    """A conjunction of constraints, in isl's notation. It is `exact` until something has been left out."""

    def __init__(self) -> None:
        self.symbols: dict[object, str] = {}
        self.constraints: list[Formula] = []
        self.definitions: list[Formula] = []  # of the symbols that stand for a minimum, a maximum or a choice
        self.parameters: list[str] = []  # the symbols that all instances share
        self.exact = True

    def symbol(self, key: object, name: str | None = None) -> str:
        """Without a name, one that means nothing outside this system."""
        return self.symbols.setdefault(key, name or f"_{len(self.symbols)}")

    def require(self, constraint: str | Formula) -> None:
        self.constraints.append(Formula(constraint) if isinstance(constraint, str) else constraint)

    def value(self, node: ir.Expr, at: Instance) -> str:
        form = affine.linear(ex.index(node))
        parts = [self._term(term, at) if w == 1 else f"{w}*{self._term(term, at)}" for term, w in form.terms.items()]
        return " + ".join([*parts, str(form.offset)] if form.offset or not parts else parts).replace("+ -", "- ")

    def _term(self, node: ir.Expr, at: Instance) -> str:
        match node:
            case ir.Cast(ir.Var() as var) if var.dtype.is_integer and node.dtype is int64:
                return self._unknown(var, at)
            case ir.Op(name="floordiv" | "mod", args=(value, ir.Const(int(divisor)))) if divisor > 0:
                inside = self.value(value, at)
                return f"floor(({inside})/{divisor})" if node.name == "floordiv" else f"(({inside}) mod {divisor})"
            case ir.Op(name="min" | "max", args=(a, b)):
                return self._choice(node, ex.le(a, b) if node.name == "min" else ex.le(b, a), a, b, at)
            case ir.Where():
                return self._choice(node, node.condition, node.then, node.otherwise, at)
        return self._unknown(node, at)

    def _choice(self, node: ir.Expr, condition: ir.Expr, then: ir.Expr, otherwise: ir.Expr, at: Instance) -> str:
        key = _key(node, at) or object()
        if key not in self.symbols:
            name = self.symbol(key)
            sides = ((True, then), (False, otherwise))
            cases = [(self.truth(condition, at, holds), Formula(f"{name} = {self.value(x, at)}")) for holds, x in sides]
            self.definitions.append(_any(*(_all(*case) for case in cases)))
        return self.symbols[key]

    def _unknown(self, node: ir.Expr, at: Instance) -> str:
        key = _key(node, at)
        self.exact &= key is not None and isinstance(node, ir.Var)
        if key is None:
            return self.symbol(object())
        name = self.symbol(key, _name(node) + key[1])
        if name not in self.parameters and walk.variables(node).isdisjoint(at.own):
            self.parameters.append(name)
        return name

    def truth(self, node: ir.Expr, at: Instance, holds: bool = True) -> Formula:
        """That a condition holds, or that it does not."""
        match node:
            case ir.Const():
                return Formula("0 = 0" if bool(node.value) == holds else "0 = 1")
            case ir.Op(name="not", args=(inner,)):
                return self.truth(inner, at, not holds)
            case ir.Op(name="and" | "or", args=(a, b)) if node.dtype is bool_:
                join = _all if (node.name == "and") == holds else _any
                return join(self.truth(a, at, holds), self.truth(b, at, holds))
            case ir.Where(a, b, ex.FALSE):
                return self.truth(ir.Op("and", (a, b), bool_), at, holds)
            case ir.Where(a, ex.TRUE, b):
                return self.truth(ir.Op("or", (a, b), bool_), at, holds)
            case ir.Op(args=(a, b)) if node.name in _COMPARISONS and a.dtype is int64:
                sign = _COMPARISONS[node.name][not holds]
                return Formula(f"{self.value(a, at)} {sign} {self.value(b, at)}", 2 if sign == "!=" else 1)
        return Formula(f"{self._unknown(node, at)} {'>' if holds else '<='} 0")

    def within(self, indices: Sequence[ir.Var], extents: Sequence[ir.Expr], at: Instance) -> None:
        for var, extent in zip(indices, extents, strict=True):
            self.require(f"0 <= {self.value(var, at)} < {self.value(extent, at)}")

    def reaches(self, nest: Nest, at: Instance) -> None:
        """Require that the instance lies in the domain of a nest."""
        for level in nest:
            if isinstance(level, Guard):
                self.require(self.truth(level.condition, at))
                continue
            var, start, stop = (self.value(part, at) for part in (level.var, level.start, level.stop))
            step = ex.constant(level.step)
            self.require(f"{stop} < {var} <= {start}" if step and step < 0 else f"{start} <= {var} < {stop}")
            if step and abs(step) > 1:
                self.require(f"({var} - ({start})) mod {abs(step)} = 0")
            self.exact &= step is not None and not level.jumps

    def touches(self, access: NestAccess, at: Instance) -> list[str]:
        """Require that the access touches the element whose coordinates this returns."""
        element = [self.symbol(("element", axis), f"_x{axis}") for axis in range(len(access.origin))]
        for x, origin, extent, size in zip(element, access.origin, access.extents, access.tensor.shape, strict=True):
            first = self.value(origin, at)
            self.require(f"{x} = {first}" if extent == 1 else f"{first} <= {x} < {first} + {extent}")
            self.require(f"0 <= {x} < {self.value(size, at)}")
        return element

    def point(self, name: str, coordinates: Iterable[ir.Expr], at: Instance) -> str:
        """A tuple, for either side of a relation."""
        names = []
        for each in coordinates:
            if isinstance(each, ir.Var) and each in at.own:
                names.append(self._unknown(each, at))
            else:
                names.append(self.symbol(object()))
                self.require(f"{names[-1]} = {self.value(each, at)}")
        return f"{name}[{', '.join(names)}]"

    def relation(self, source: str, target: str) -> Relation:
        """From one tuple to another. Constraints that would split it into too many cases are left out."""
        kept, cases = [], 1
        for part in dict.fromkeys((*self.constraints, *self.definitions)):
            if cases * part.cases <= _MOST_CASES:
                kept.append(part.text)
                cases *= part.cases
            else:
                self.exact = False
        coordinates = " ".join(point.partition("[")[2] for point in (source, target))
        bound = {*self.parameters, *re.findall(r"[\w']+", coordinates)}
        hidden = [name for name in dict.fromkeys(self.symbols.values()) if name not in bound]
        formula = " and ".join(kept) or "true"
        formula = f"exists ({', '.join(hidden)} : {formula})" if hidden else formula
        parameters = f"[{', '.join(self.parameters)}] -> " if self.parameters else ""
        return Relation(f"{parameters}{{ {source} -> {target} : {formula} }}", exact=self.exact)

    def solutions(self) -> Relation:
        """A relation that is empty if the constraints cannot all hold."""
        own = (name for name in dict.fromkeys(self.symbols.values()) if name not in self.parameters)
        # Not the other way round: reading some maps from `[]` to named dimensions, isl frees a name twice.
        return self.relation(f"[{', '.join(own)}]", "[]")


def _name(node: ir.Expr) -> str:
    """The same in every system, since isl matches the parameters of two relations by their names."""
    if isinstance(node, ir.Var) and re.fullmatch(r"[A-Za-z]\w*", node.name, re.ASCII):
        if node.name.lower() not in _KEYWORDS:
            return node.name
    return f"_t{hashlib.sha256(repr(node).encode()).hexdigest()[:12]}"


def _key(node: ir.Expr, at: Instance) -> tuple[ir.Expr, str] | None:
    """What identifies an expression's value in an instance. None if data may change it at every evaluation."""
    used = walk.variables(node)
    if walk.find(node, ir.Load) or not all(var in at.own or var in at.shared for var in used):
        return None
    return node, at.mark if any(var in at.own for var in used) else ""


def instance(block: BlockProgram, nest: Nest, mark: str = "", *, same_block: bool = False) -> Instance:
    """An execution in some block, or in the one block that a question is about."""
    iterations = [level.var for level in nest if isinstance(level, NestLoop)]
    blocks = block.launch.blocks
    if same_block:
        return Instance(mark, iterations, (*blocks, *block.scalars))
    return Instance(mark, (*blocks, *iterations), block.scalars)
