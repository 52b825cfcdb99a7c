"""The expression half of the engine: Python's expressions, over constants and run-time values alike."""

from __future__ import annotations

import ast
import math
import operator
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError, Error
from corelane.dataflow.frontend.engine import intrinsics, source
from corelane.dataflow.frontend.engine.builder import Builder, NeedsConstant, is_library
from corelane.dataflow.frontend.engine.dependencies import fingerprint, is_plain_python, note_subscript
from corelane.dataflow.frontend.engine.frames import Closure, Frame
from corelane.dataflow.frontend.engine.intrinsics import Text, is_symbolic
from corelane.dataflow.frontend.engine.loops import Range
from corelane.dataflow.frontend.engine.merging import Unusable, move_all, phi_for
from corelane.dataflow.frontend.engine.values import (
    Operand,
    Scalar,
    Symbol,
    as_index,
    as_number,
    as_scalar,
    describe,
    where,
)
from corelane.dataflow.ir import dtypes
from corelane.dataflow.ir import expressions as ex

BINARY = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"},
}
_UNARY: dict[type, Callable[[Any], Any]] = {ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Is: operator.is_, ast.IsNot: operator.is_not},
}
_MUTATORS = {
    *("append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear", "sort", "reverse", "rotate"),
}
CONTAINERS = (list, dict, set, deque)
_LONGEST_TABLE = 256  # a run-time index into constants becomes a tree of choices
_ONE_ELEMENT = "Give every index to test an element, or write `is not None`."
_ONCE = "Python objects change once, while the kernel is compiled. Keep state in blocks or scalars."


class Evaluator(ABC):
    frame: Frame
    reads_in_order = True  # an operand is read before a later one's effects; else where the statement uses it

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.scope = object()  # changes inside every run-time branch and loop
        self.callers: list[Frame] = []
        self._made_in: dict[int, tuple[object, object]] = {}

    @property
    @abstractmethod
    def is_unconditional(self) -> bool:
        """Whether what is being compiled runs exactly once."""

    @abstractmethod
    def inline(self, closure: Closure, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    @abstractmethod
    def assign(self, target: ast.expr, value: Any) -> None: ...

    def visit(self, node: ast.AST) -> Any:
        """Evaluate an expression or run a statement, blaming its line for whatever goes wrong."""
        outer = self.builder.span
        span = self.builder.span = source.span_of(node, self.frame.file)
        try:
            handler = getattr(self, f"on_{type(node).__name__}", None)
            if handler is None:
                raise CompileError(f"`{_spelling(node)}` cannot be compiled", hint="See docs/language.md for what can.")
            return handler(node)
        except Error as error:
            error.span = error.span or span
            raise
        except RecursionError:
            raise CompileError("this recursion does not end while the kernel is compiled", span) from None
        except Exception as error:
            raise CompileError(f"{type(error).__name__}: {error}", span) from error
        finally:
            self.builder.span = outer

    def settle(self, value: Any, name: str) -> Any:
        """Evaluate now whatever is lazy in a value that is being kept."""
        if type(value) is tuple and is_symbolic(value):
            return tuple(self.settle(part, name) for part in value)
        return value.bound(name) if isinstance(value, Symbol) else value

    def sequence(self, items: Any) -> Any:
        """What an unrolled loop runs over, read before its first iteration."""
        return self.settle(items, "item") if self.reads_in_order else items

    def take(self, target: ast.expr, item: Any) -> None:
        """Begin an iteration of an unrolled loop."""
        self.assign(target, item)

    def in_order(self, steps: Iterable[Callable[[], Any]]) -> list[Any]:
        """The steps' values. Those are lazy, so before a step that changes memory the earlier ones are settled."""
        values: list[Any] = []

        def settle_earlier() -> None:
            values[:-1] = [self.settle(value, "operand") for value in values[:-1]]

        lazy = False
        for step in steps:
            with self.builder.watching(settle_earlier) if lazy else nullcontext():
                values.append(step())
            lazy = self.reads_in_order and (lazy or is_symbolic(values[-1]))
        return values

    def operands(self, *nodes: ast.expr) -> list[Any]:
        return self.in_order(partial(self.visit, node) for node in nodes)

    def values_besides(self, names: Container[str]) -> list[Any]:
        """What every name in reach holds, except these of the current call's."""
        own = [value for name, value in self.frame.locals.items() if name not in names]
        return own + [value for frame in self.callers for value in frame.locals.values()]

    def truth(self, value: Any) -> bool | ir.Expr:
        if not isinstance(value, Operand):
            if _is_data(value):
                raise CompileError(f"{describe(value)} is neither true nor false", hint=_ONE_ELEMENT)
            return bool(value)
        condition = as_scalar(value, dtypes.bool_)
        return bool(condition.value) if isinstance(condition, ir.Const) else condition

    def made(self, container: Any) -> Any:
        """Note where a list, dict or set was made. Only code under the same run-time conditions may change it."""
        self._made_in[id(container)] = container, self.scope
        return container

    def check_mutable(self, container: object) -> None:
        if self._made_in.get(id(container), (None, None))[1] is not self.scope:
            raise NeedsConstant(
                f"this changes a Python {type(container).__name__} that was made outside this branch, loop or program",
                hint=_ONCE,
            )

    def check_array_mutable(self, value: Any) -> None:
        """A constant array is about to change in place, if that is what this is."""
        if hasattr(value, "tolist") and getattr(value, "shape", None) and not self.is_unconditional:
            raise NeedsConstant("this changes a constant array inside a branch or loop", hint=_ONCE)

    def choose(self, condition: ir.Expr, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """A conditional expression. Statements that a side emits run only if it is chosen."""
        builder, outer = self.builder, self.scope
        bodies, values = [], []
        for side in (then, otherwise):
            self.scope = object()
            with builder.nested() as body:
                value = side()
                values.append(value if isinstance(value, Scalar) else self.settle(value, "choice"))
            bodies.append(body)
        self.scope = outer
        if not any(bodies) and all(isinstance(v, Scalar) or as_number(v) is not None for v in values):
            return where(Scalar(condition), *values)
        phi = phi_for(values, "choice")
        if isinstance(phi, Unusable):
            raise NeedsConstant(f"the result {phi.reason}", hint=phi.hint)
        for body, value in zip(bodies, values, strict=True):
            with builder.nested(body):
                move_all([(phi, value)], self.values_besides(()))
        builder.emit(ir.If(condition, tuple(bodies[0]), tuple(bodies[1])))
        return phi

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        symbolic = is_symbolic(args) or is_symbolic(kwargs)
        if isinstance(function, partial):
            return self.call(function.func, [*function.args, *args], {**function.keywords, **kwargs})
        if _draws(function) and not self.is_unconditional:
            message = "this draws once, while the kernel is compiled, and would give every iteration the same number"
            raise NeedsConstant(message, hint="Pass random numbers in a tensor.")
        if isinstance(function, MethodType):
            return self.call(function.__func__, [function.__self__, *args], kwargs)
        if isinstance(function, FunctionType):
            if is_library(function.__globals__.get("__name__", "")):
                return function(*args, **kwargs)
            if self._is_source(function, args, kwargs):
                return self.inline(Closure.of(function), args, kwargs)
            return self._computed(function, args, kwargs)
        if isinstance(getattr(type(function), "__call__", None), FunctionType):  # noqa: B004
            return self.call(type(function).__call__, [function, *args], kwargs)
        owner = getattr(function, "__self__", None)
        if isinstance(owner, CONTAINERS) and function.__name__ in _MUTATORS:
            self.check_mutable(owner)
            args = [self.settle(arg, "item") for arg in args]
        if getattr(function, "__name__", "") in ("fill", "sort", "put"):
            self.check_array_mutable(owner)
        if function is next:
            self.check_mutable(args[0])
        if function is reversed and isinstance(args[0], range):
            return args[0][::-1]
        if symbolic and type(function).__name__ == "ufunc":
            message = f"NumPy's `{function.__name__}` cannot work on values that exist only at run time"
            raise CompileError(message, hint="Use the language's own functions.")
        if symbolic and self.reads_in_order and function in (zip, enumerate, reversed, iter):
            args = [self.settle(arg, "item") if type(arg) is tuple else arg for arg in args]
        if type(function).__hash__ is not None:
            function = intrinsics.ALWAYS.get(function) or (symbolic and intrinsics.ON_SYMBOLS.get(function)) or function
        if symbolic and self.reads_in_order and _keeps_arguments(function):
            args = [tuple(arg) if function is list else arg for arg in args]
            args = [self.settle(arg, "item") for arg in args]
            kwargs = {name: self.settle(value, name) for name, value in kwargs.items()}
        result = function(*args, **kwargs)
        return self.made(result) if function in (*CONTAINERS, sorted, iter) else result

    def _computed(self, function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a function as plain Python. That happens once, so under run-time control it must change nothing."""
        if self.is_unconditional:
            return function(*args, **kwargs)
        before = fingerprint((function, args, kwargs))
        result = function(*args, **kwargs)
        if fingerprint((function, args, kwargs)) != before:
            raise CompileError(f"`{function.__name__}` changes a Python object inside a branch or loop", hint=_ONCE)
        return result

    def _is_source(self, function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether to compile a function's body. One that only computes constants is simply called."""
        may_change = not self.is_unconditional and any(id(arg) in self._made_in for arg in args)
        return may_change or not is_plain_python((function, args, kwargs))

    def closure(self, node: source.FunctionNode) -> Closure:
        spec = node.args
        named = zip(spec.kwonlyargs, spec.kw_defaults, strict=True)
        keywords = {arg.arg: self.settle(self.visit(default), "default") for arg, default in named if default}
        defaults = [self.settle(self.visit(default), "default") for default in spec.defaults]
        return Closure(node, self.frame.file, self.frame.look_up, defaults, keywords)

    def items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        return _spread(nodes, self.operands(*nodes))

    def on_Starred(self, node: ast.Starred) -> tuple[Any, ...]:
        return tuple(self.visit(node.value))

    def on_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def on_Name(self, node: ast.Name) -> Any:
        value = self.frame.look_up(node.id)
        if isinstance(value, Symbol):
            value.seen_as(node.id)
        return value

    def on_Attribute(self, node: ast.Attribute) -> Any:
        return getattr(self.visit(node.value), node.attr)

    def on_Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self.items(node.elts))

    def on_List(self, node: ast.List) -> Any:
        return self.made([self.settle(item, "item") for item in self.items(node.elts)])

    def on_Set(self, node: ast.Set) -> Any:
        return self.made(set(self.items(node.elts)))

    def on_Dict(self, node: ast.Dict) -> Any:
        result: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            result.update({self.visit(key): self.settle(self.visit(value), "item")} if key else self.visit(value))
        return self.made(result)

    def on_Slice(self, node: ast.Slice) -> Any:
        return slice(*(part and self.visit(part) for part in (node.lower, node.upper, node.step)))

    def on_Subscript(self, node: ast.Subscript) -> Any:
        container, key = self.operands(node.value, node.slice)
        note_subscript(container)
        is_array = hasattr(container, "tolist")
        if not (is_symbolic(key) and (is_array or isinstance(container, tuple | list))):
            return container[key]
        table = container.tolist() if is_array and 0 < math.prod(container.shape) <= _LONGEST_TABLE else container
        if isinstance(key, Scalar) and isinstance(table, tuple | list) and table:
            if all(isinstance(item, Scalar) or as_number(item) is not None for item in table):
                return self._table_entry(table, as_index(key))
        raise NeedsConstant(
            f"a run-time index works only on a flat tuple or list of numbers, or a 1-D array of up to {_LONGEST_TABLE}",
            hint="Flatten the table, or pass it as a tensor.",
        )

    def _table_entry(self, table: Sequence[Any], index: ir.Expr) -> Any:
        size, index = len(table), self.builder.define(index, "index")
        inside = ex.all_of(ex.le(-size, index), ex.lt(index, size))
        self.builder.emit(ir.Check(inside, "bounds", f"index {{}} is outside a sequence of {size}", (index,)))
        position = Scalar(self.builder.define(ex.mod(index, size), "position"))

        def search(start: int, stop: int) -> Any:
            if stop - start == 1:
                return table[start]
            middle = (start + stop) // 2
            return where(position < middle, search(start, middle), search(middle, stop))

        return search(0, size)

    def on_BinOp(self, node: ast.BinOp) -> Any:
        return getattr(operator, f"__{BINARY[type(node.op)]}__")(*self.operands(node.left, node.right))

    def on_UnaryOp(self, node: ast.UnaryOp) -> Any:
        value = self.visit(node.operand)
        return self._negated(value) if isinstance(node.op, ast.Not) else _UNARY[type(node.op)](value)

    def _negated(self, value: Any) -> Any:
        truth = self.truth(value)
        return not truth if isinstance(truth, bool) else Scalar(ex.op("not", truth))

    def _short_circuit(self, conjunction: bool, parts: Sequence[Callable[[], Any]]) -> Any:
        first = parts[0]()
        if len(parts) == 1:
            return first
        truth, rest = self.truth(first), partial(self._short_circuit, conjunction, parts[1:])
        if isinstance(truth, bool):
            return rest() if truth == conjunction else first
        # A bool that stopped the evaluation is known, which keeps its expression out of the result.
        stopped = (not conjunction) if first.dtype is dtypes.bool_ else first
        return self.choose(truth, rest, lambda: stopped) if conjunction else self.choose(truth, lambda: stopped, rest)

    def on_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._short_circuit(isinstance(node.op, ast.And), [partial(self.visit, value) for value in node.values])

    def on_Compare(self, node: ast.Compare) -> Any:
        latest = self.visit(node.left)

        def step(op: ast.cmpop, right: ast.expr) -> Any:
            nonlocal latest
            left, latest = self.in_order([lambda: latest, partial(self.visit, right)])
            return self._compare(type(op), left, latest)

        return self._short_circuit(
            True, [partial(step, *pair) for pair in zip(node.ops, node.comparators, strict=True)]
        )

    def _compare(self, op: type, left: Any, right: Any) -> Any:
        if op in (ast.In, ast.NotIn):
            found = self._contains(right, left)
            return found if op is ast.In else self._negated(found)
        if op in (ast.Eq, ast.NotEq) and type(left) is type(right) and type(left) in (tuple, list):
            pairs = [partial(self._compare, ast.Eq, a, b) for a, b in zip(left, right, strict=False)]
            equal = self._short_circuit(True, [lambda: len(left) == len(right), *pairs])
            return equal if op is ast.Eq else self._negated(equal)
        if op in (ast.Eq, ast.NotEq) and (_never_equal(left, right) or _never_equal(right, left)):
            raise CompileError(
                f"cannot compare {describe(left)} with {describe(right)}", hint="Compare numbers or local blocks."
            )
        return _COMPARISONS[op](left, right)

    def _contains(self, items: Any, value: Any) -> Any:
        if not is_symbolic((value, items)):
            return value in items
        if isinstance(items, range) and isinstance(value, Scalar) and value.dtype.is_integer:
            items = Range(items.start, items.stop, items.step)
        if isinstance(items, Range):
            return items.includes(value)
        return self._short_circuit(False, [*(partial(self._compare, ast.Eq, value, x) for x in items), lambda: False])

    def on_IfExp(self, node: ast.IfExp) -> Any:
        truth = self.truth(self.visit(node.test))
        if isinstance(truth, bool):
            return self.visit(node.body if truth else node.orelse)
        return self.choose(truth, partial(self.visit, node.body), partial(self.visit, node.orelse))

    def on_Call(self, node: ast.Call) -> Any:
        wish, self.builder.wish = self.builder.wish, None  # the name is for this call's result, not its arguments'
        function = self.visit(node.func)
        values = self.operands(*node.args, *(keyword.value for keyword in node.keywords))
        kwargs: dict[str, Any] = {}
        for keyword, value in zip(node.keywords, values[len(node.args) :], strict=True):
            kwargs.update({keyword.arg: value} if keyword.arg else value)
        self.builder.wish = wish
        return self.call(function, _spread(node.args, values[: len(node.args)]), kwargs)

    def on_Lambda(self, node: ast.Lambda) -> Any:
        return self.closure(node)

    def on_JoinedStr(self, node: ast.JoinedStr) -> Any:
        parts = self.items(node.values)
        return Text(parts) if is_symbolic(parts) else "".join(parts)

    def on_FormattedValue(self, node: ast.FormattedValue) -> Any:
        value, spec = self.visit(node.value), self.visit(node.format_spec) if node.format_spec else ""
        if not is_symbolic(value):
            convert: dict[int, Callable[[Any], str]] = {ord("r"): repr, ord("s"): str, ord("a"): ascii}
            return format(convert[node.conversion](value) if node.conversion in convert else value, spec)
        if spec:
            raise CompileError("a run-time value cannot have a format specification")
        return self.settle(value, "shown")

    def _comprehend(self, generators: Sequence[ast.comprehension], result: Callable[[], Any]) -> list[Any]:
        def iterations(level: int) -> Iterator[Any]:
            if level == len(generators):
                yield self.settle(result(), "item")
                return
            for item in first if level == 0 else self.sequence(self.visit(generators[level].iter)):
                self.take(generators[level].target, item)
                if all(self.visit(condition) for condition in generators[level].ifs):
                    yield from iterations(level + 1)

        outer, first = self.frame, self.sequence(self.visit(generators[0].iter))
        self.frame = Frame(outer.file, set(source.bound_names(g.target for g in generators)), outer.look_up)
        try:
            return list(iterations(0))
        finally:
            self.frame = outer

    def on_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        return self.made(self._comprehend(node.generators, partial(self.visit, node.elt)))

    on_GeneratorExp = on_ListComp

    def on_DictComp(self, node: ast.DictComp) -> Any:
        return self.made(
            dict(self._comprehend(node.generators, lambda: (self.visit(node.key), self.visit(node.value))))
        )


def _spread(nodes: Sequence[ast.expr], values: Sequence[Any]) -> list[Any]:
    """The values of a display or an argument list, with the starred ones unpacked."""
    parts = (value if isinstance(node, ast.Starred) else [value] for node, value in zip(nodes, values, strict=True))
    return [item for part in parts for item in part]


def _keeps_arguments(function: object) -> bool:
    """Whether it is a class, such as `partial` or a named tuple, whose objects may hold on to lazy values."""
    return isinstance(function, type) and not issubclass(function, Symbol | slice | enumerate | zip | reversed | type)


def _draws(function: object) -> bool:
    """Whether it is a method of Python's or NumPy's random generators, as the functions of their modules are."""
    module = type(getattr(function, "__self__", None)).__module__
    return module == "random" or module.startswith("numpy.random")


def _is_data(value: object) -> bool:
    """Whether it is a tensor or a part of one, or a tile program's buffer."""
    return isinstance(value, Symbol) and not isinstance(value, Operand) and hasattr(type(value), "shape")


def _never_equal(a: object, b: object) -> bool:
    """Whether `a == b` looks elementwise, though Python would fall back on identity and say no."""
    if _is_data(a):
        return isinstance(b, Operand) or as_number(b) is not None
    is_array = bool(getattr(b, "ndim", 0)) and not isinstance(b, Operand)
    return isinstance(a, Operand) and (is_array or (bool(a.shape) and isinstance(b, tuple | list)))


def _spelling(node: ast.AST) -> str:
    words = {"NamedExpr": ":=", "ImportFrom": "import", "ClassDef": "class", "Delete": "del", "YieldFrom": "yield"}
    name = type(node).__name__
    return words.get(name, "async" if name.startswith("Async") else name.lower())
