"""isl maps, composed lazily, and the solver that answers questions about them.

A relation is only a recipe until a question needs it, and answers are remembered by that recipe. So a warm start
composes the same relations and gets the same answers, and never imports isl.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import islpy

Bounds: TypeAlias = tuple[int | None, int | None]
"""The least and the greatest value. None is unbounded, or unknown."""

_MOST_OPERATIONS = 200_000  # isl gives up after this many steps of one question: some tens of milliseconds


@dataclass(frozen=True)
class Relation:
    """A map in isl's notation, or one of isl's operations on `operands`. Unless `exact`, it contains the true one."""

    text: str
    operands: tuple[Relation, ...] = ()
    exact: bool = True

    def __str__(self) -> str:
        return f"{self.text}({', '.join(map(str, self.operands))})" if self.operands else self.text

    def _with(self, operation: str, *others: Relation) -> Relation:
        return Relation(operation, (self, *others), self.exact and all(other.exact for other in others))

    def then(self, other: Relation) -> Relation:
        """The composition: this one first."""
        return self._with("apply_range", other)

    def reverse(self) -> Relation:
        return self._with("reverse")

    def __and__(self, other: Relation) -> Relation:
        return self._with("intersect", other)

    def unequal(self) -> Relation:
        """Between any two different points of the space that this maps into."""
        return self._with("unequal")

    def seen_through(self, function: Relation) -> Relation:
        """The pairs of this relation, with both ends mapped by the function."""
        return function.reverse().then(self).then(function)

    def to_isl(self, context: islpy.Context) -> islpy.Map:
        import islpy

        if not self.operands:
            return islpy.Map.read_from_str(context, self.text)
        first, *others = (operand.to_isl(context) for operand in self.operands)
        if self.text == "unequal":
            space = first.get_space().range()
            return islpy.Map.lex_lt(space).union(islpy.Map.lex_gt(space))
        return getattr(first, self.text)(*others)  # type: ignore[no-any-return]


def _for_any_sizes(points: islpy.Set) -> islpy.Set:
    import islpy

    return points.project_out(islpy.dim_type.param, 0, points.dim(islpy.dim_type.param))


def _distances(pairs: islpy.Map) -> list[list[int | None]]:
    import islpy

    deltas = _for_any_sizes(pairs.deltas())
    dimensions = range(deltas.dim(islpy.dim_type.set))
    if deltas.is_empty():
        return [[0, 0] for _ in dimensions]
    ends = ((deltas.dim_min_val(n), deltas.dim_max_val(n)) for n in dimensions)
    return [[end.to_python() if end.is_int() else None for end in pair] for pair in ends]


def _values(relation: islpy.Map) -> list[int]:
    import islpy

    found: list[int] = []
    points = _for_any_sizes(relation.range())
    points.foreach_point(lambda point: found.append(point.get_coordinate_val(islpy.dim_type.set, 0).to_python()))
    return sorted(found)


class Solver:
    """isl, behind a memo of its answers as JSON. Where isl gives up, each method gives the answer that is safe."""

    def __init__(self, memo: MutableMapping[str, Any]) -> None:
        self.memo = memo
        self._context: islpy.Context | None = None

    def is_empty(self, relation: Relation) -> bool:
        return self._ask("empty", relation, lambda built: built.is_empty()) is True

    def has_points(self, relation: Relation) -> bool:
        return self._ask("empty", relation, lambda built: built.is_empty()) is False

    def distances(self, pairs: Relation, dimensions: int) -> list[Bounds]:
        """How far each coordinate moves from the first of a pair to the second. With no pairs, nothing moves."""
        found = self._ask("distances", pairs, _distances) or [[None, None]] * dimensions
        return [(low, high) for low, high in found]

    def values(self, relation: Relation) -> list[int] | None:
        """All that a relation reaches in its range, which has one bounded dimension."""
        return self._ask("values", relation, _values)  # type: ignore[no-any-return]

    def _ask(self, question: str, relation: Relation, answer: Callable[[islpy.Map], object]) -> Any:
        key = f"{question} {hashlib.sha256(str(relation).encode()).hexdigest()[:32]}"
        if key not in self.memo:
            import islpy

            self._context = self._context or islpy.Context()  # a context must not be shared between threads
            self._context.set_max_operations(_MOST_OPERATIONS)
            self._context.reset_operations()
            try:
                self.memo[key] = answer(relation.to_isl(self._context))
            except islpy.Error:
                self.memo[key] = None
        return self.memo[key]
