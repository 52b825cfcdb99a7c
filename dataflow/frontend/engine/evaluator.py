"""The expression half of the engine: Python's expressions, over constants and run-time values alike."""

from __future__ import annotations

import ast
import copy
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError, Error
from corelane.dataflow.frontend.engine import intrinsics, source
from corelane.dataflow.frontend.engine.blocks import View
from corelane.dataflow.frontend.engine.builder import Builder, NeedsConstant, foresee, is_library
from corelane.dataflow.frontend.engine.dependencies import is_plain_python, note_subscript
from corelane.dataflow.frontend.engine.frames import Closure, Frame
from corelane.dataflow.frontend.engine.intrinsics import Text, is_symbolic
from corelane.dataflow.frontend.engine.loops import Loop, Range
from corelane.dataflow.frontend.engine.merging import Unusable, move_all, phi_for
from corelane.dataflow.frontend.engine.misfits import what_it_has, what_it_takes
from corelane.dataflow.frontend.engine.native import END, Countdown, Generator, Native, is_lazy, is_plain
from corelane.dataflow.frontend.engine.reachability import CONTAINERS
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
_LONGEST_TABLE = 256  # a run-time index into constants becomes a tree of choices
_ONE_ELEMENT = "Give every index to test an element, or write `is not None`."


class Evaluator(Native, ABC):
    frame: Frame
    reads_in_order = True  # an operand is read before a later one's effects; else where the statement uses it

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self.callers: list[Frame] = []
        self.closure_of = cache(Closure.of)
        self.wishes: dict[ast.expr, Iterator[str | None]] = {}  # the names that a call's results are unpacked into

    @abstractmethod
    def inline(self, closure: Closure, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    @abstractmethod
    def assign(self, target: ast.expr, value: Any) -> None: ...

    def visit(self, node: ast.AST) -> Any:
        """Evaluate an expression or run a statement, blaming its line for whatever goes wrong."""
        outer = self.builder.span
        span = self.builder.span = source.span_of(node, self.frame.file)
        try:
            self.builder.count_step()
            handler = getattr(self, f"on_{type(node).__name__}", None)
            if handler is None:
                raise CompileError(f"`{_spelling(node)}` cannot be compiled", hint="See docs/language.md for what can.")
            self.objects.check_fresh(result := handler(node))
            return result
        except Error as error:
            error.span = error.span or span
            raise
        except RecursionError:
            raise CompileError("this nests too deeply, or is a recursion that does not end", span) from None
        except Exception as error:
            raise CompileError(f"{type(error).__name__}: {error}", span, what_it_has(error)) from error
        finally:
            self.builder.span = outer

    def sequence(self, items: Any) -> Iterator[Any]:
        """What an unrolled loop runs over, read before its first iteration."""
        return self.iterate(self.settle(items, "item"))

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
            lazy = self.reads_in_order and (lazy or is_lazy(values[-1]))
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
            return bool(value if type(value) in CONTAINERS else self.operate(bool, value))
        condition = as_scalar(value, dtypes.bool_)
        return bool(condition.value) if isinstance(condition, ir.Const) else condition

    def choose(self, condition: ir.Expr, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """A conditional expression. Statements that a side emits run only if it is chosen."""
        builder = self.builder
        bodies, values = [], []
        for side in (then, otherwise):
            with builder.nested() as body, self.objects.conditional():
                value = side()
                values.append(value if isinstance(value, Scalar) else self.settle(value, "choice"))
            bodies.append(body)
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
        if isinstance(function, Closure):
            return self.inline(function, args, kwargs)
        if isinstance(function, partial):
            return self.call(function.func, [*function.args, *args], {**function.keywords, **kwargs})
        if isinstance(function, MethodType):
            return self.call(function.__func__, [function.__self__, *args], kwargs)
        if function in (copy.copy, copy.deepcopy) and any(map(_is_data, args)):
            raise CompileError(f"Python cannot copy {describe(args[0])}", hint="Use the language's own copy().")
        if _is_ours(function):
            given = [list(self.iterate(arg)) if isinstance(arg, Iterator) else arg for arg in args]
            named = {name: list(self.iterate(x)) if isinstance(x, Iterator) else x for name, x in kwargs.items()}
            try:
                return function(*given, **named)
            except TypeError as error:
                if hint := what_it_takes(error, function):
                    raise CompileError(f"TypeError: {error}", hint=hint) from error
                raise
        if isinstance(function, FunctionType):
            is_users = not is_library(function.__globals__.get("__name__", ""))
            constants = tuple(arg.rest if isinstance(arg, Countdown) else arg for arg in args)
            if not is_users or (not is_lazy(constants) and is_plain_python((function, constants, kwargs))):
                return self.native(function, *args, named=kwargs)
            return self.inline(self.closure_of(function), args, kwargs)
        if isinstance(getattr(type(function), "__call__", None), FunctionType):  # noqa: B004
            return self.call(type(function).__call__, [function, *args], kwargs)
        return self._intrinsic(function, args, kwargs)

    def _intrinsic(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function in (any, all) and len(args) == 1 and not kwargs:
            return self._quantified(function is all, self.iterate(args[0]))
        if function in (min, max) and len(args) == 1 and isinstance(args[0], Iterator) and not kwargs:
            return self.native(intrinsics.extreme, function, args[0])
        if function is print:
            return intrinsics.print_(*args, **kwargs)
        is_ufunc = type(function).__name__ == "ufunc"
        replacement = intrinsics.ON_SYMBOLS.get(function) if type(function).__hash__ is not None else None
        if (replacement or is_ufunc or function is enumerate) and (is_symbolic(args) or is_symbolic(kwargs)):
            if is_ufunc:
                message = f"NumPy's `{function.__name__}` cannot work on values that exist only at run time"
                raise CompileError(message, hint="Use the language's own functions.")
            if replacement:
                return replacement(*args, **kwargs)
            function = intrinsics.enumerated
        return self.builtin(function, args, kwargs)

    def closure(self, node: source.FunctionNode) -> Closure:
        spec = node.args
        named = zip(spec.kwonlyargs, spec.kw_defaults, strict=True)
        keywords = {arg.arg: self.settle(self.visit(default), "default") for arg, default in named if default}
        defaults = [self.settle(self.visit(default), "default") for default in spec.defaults]
        return Closure(node, self.frame.file, self.frame.look_up, defaults, keywords)

    def items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        return _spread(nodes, self.operands(*nodes))

    def on_Starred(self, node: ast.Starred) -> tuple[Any, ...]:
        return tuple(self.iterate(self.visit(node.value)))

    def on_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def on_Name(self, node: ast.Name) -> Any:
        value = self.frame.look_up(node.id)
        if isinstance(value, Symbol):
            value.seen_as(node.id)
        return value

    def on_Attribute(self, node: ast.Attribute) -> Any:
        return self.attribute(self.visit(node.value), node.attr)

    def on_Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self.items(node.elts))

    def on_List(self, node: ast.List) -> Any:
        return self.objects.made([self.settle(item, "item") for item in self.items(node.elts)])

    def on_Set(self, node: ast.Set) -> Any:
        return self.objects.made(set(self.items(node.elts)))

    def on_Dict(self, node: ast.Dict) -> Any:
        result: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            result.update({self.visit(key): self.settle(self.visit(value), "item")} if key else self.visit(value))
        return self.objects.made(result)

    def on_Slice(self, node: ast.Slice) -> Any:
        parts = node.lower, node.upper, node.step
        return slice(*self.in_order(partial(self.visit, part) if part else lambda: None for part in parts))

    def on_Subscript(self, node: ast.Subscript) -> Any:
        container, key = self.operands(node.value, node.slice)
        note_subscript(container)
        is_array = hasattr(container, "tolist")
        if not (is_symbolic(key) and (is_array or isinstance(container, tuple | list))):
            return self.item(container, key)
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
        links = [node]  # a long sum nests to the left, deeper than Python's stack
        while isinstance(links[-1].left, ast.BinOp):
            links.append(links[-1].left)
        if len(links) < 8:
            left, right = self.operands(node.left, node.right)
            if type(left) is type(right) is list and isinstance(node.op, ast.Add):
                return self.objects.made(left + right)
            return self.binary(BINARY[type(node.op)], left, right)
        value = self.visit(links.pop())
        for link in reversed(links):
            value = self.visit(ast.copy_location(ast.BinOp(ast.Constant(value), link.op, link.right), link))
        return value

    def binary(self, name: str, a: Any, b: Any) -> Any:
        """One of Python's operators, by its name in the `operator` module."""
        return self.operate(getattr(operator, f"__{name}__"), a, b)

    def on_UnaryOp(self, node: ast.UnaryOp) -> Any:
        value = self.visit(node.operand)
        return self._negated(value) if isinstance(node.op, ast.Not) else self.operate(_UNARY[type(node.op)], value)

    def _negated(self, value: Any) -> Any:
        truth = self.truth(value)
        return not truth if isinstance(truth, bool) else Scalar(ex.op("not", truth))

    def _short_circuit(self, conjunction: bool, parts: Sequence[Callable[[], Any]]) -> Any:
        if len(parts) > 16:
            halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
            parts = [partial(self._short_circuit, conjunction, half) for half in halves]
        first = parts[0]()
        if len(parts) == 1:
            return first
        truth, rest = self.truth(first), partial(self._short_circuit, conjunction, parts[1:])
        if isinstance(truth, bool):
            return rest() if truth == conjunction else first
        # A bool that stopped the evaluation is known, which keeps its expression out of the result.
        stopped = (not conjunction) if first.dtype is dtypes.bool_ else first
        return self.choose(truth, rest, lambda: stopped) if conjunction else self.choose(truth, lambda: stopped, rest)

    def _quantified(self, conjunction: bool, items: Iterator[Any]) -> Any:
        """`all` or `any`. What an item does besides giving a value happens only if those before it have not decided."""
        builder, undecided = self.builder, ex.const(conjunction, dtypes.bool_)
        result: ir.Expr = undecided
        guarded = False
        with ExitStack() as scopes:
            while True:
                with builder.nested() as body:
                    item = next(items, END)
                    truth = conjunction if item is END else self.truth(item)
                value = ex.const(truth, dtypes.bool_) if isinstance(truth, bool) else truth
                if result is undecided and not isinstance(truth, bool):
                    scopes.enter_context(self.objects.conditional())
                if result is not undecided and (guarded := guarded or not builder.only_defines(body)):
                    found = ir.Var(builder.names.fresh("all" if conjunction else "any"), dtypes.bool_)
                    builder.emit(ir.Assign(found, result))
                    with builder.when(found if conjunction else ex.op("not", found)):
                        builder.extend(body)
                        builder.emit(ir.Assign(found, value))
                    result = found
                else:
                    builder.extend(body)
                    result = result if truth is conjunction else ex.op("and" if conjunction else "or", result, value)
                if item is END or truth is (not conjunction):
                    return Scalar(result) if item is END and result is not undecided else truth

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
        if op not in (ast.Is, ast.IsNot):
            return self.operate(_COMPARISONS[op], left, right)
        if left is not right and self._may_be_one(left, right):
            raise NeedsConstant("whether these are one object depends on the run", hint="Keep a number that says.")
        return _COMPARISONS[op](left, right)

    def _may_be_one(self, a: object, b: object) -> bool:
        if not (isinstance(a, View) and isinstance(b, View)):
            return self.objects.may_be_one(a, b)
        return a.shape == b.shape and not {a.memory, b.memory}.isdisjoint({*self.builder.phis, *self.builder.rebound})

    def _contains(self, items: Any, value: Any) -> Any:
        if not is_symbolic((value, items)) and not isinstance(items, Iterator):
            is_direct = type(items) in (set, dict) and is_plain(value)
            return value in items if is_direct else self.operate(operator.contains, items, value)
        if isinstance(items, range) and isinstance(value, Scalar) and value.dtype.is_integer:
            items = Range(items.start, items.stop, items.step)
        if isinstance(items, Range):
            self.use_up(items)
            return items.includes(value)
        if isinstance(items, Iterator):
            value = self.settle(value, "operand")
        return self._quantified(False, (self._compare(ast.Eq, value, x) for x in self.iterate(items)))

    def use_up(self, items: Loop) -> None:
        for ticket in items.tickets:
            self.objects.spend(ticket)

    def on_IfExp(self, node: ast.IfExp) -> Any:
        truth = self.truth(self.visit(node.test))
        if isinstance(truth, bool):
            return self.visit(node.body if truth else node.orelse)
        return self.choose(truth, partial(self.visit, node.body), partial(self.visit, node.orelse))

    def on_Call(self, node: ast.Call) -> Any:
        wish, self.builder.wish = self.builder.wish, None  # the name is for this call's result, not its arguments'
        function, *values = self.operands(node.func, *node.args, *(keyword.value for keyword in node.keywords))
        kwargs: dict[str, Any] = {}
        for keyword, value in zip(node.keywords, values[len(node.args) :], strict=True):
            kwargs.update({keyword.arg: value} if keyword.arg else value)
        self.builder.wish = next(self.wishes[node], None) if node in self.wishes else wish
        if function is super and not values:  # Python finds these two in the method's frame
            return super(self.frame.look_up("__class__"), next(iter(self.frame.locals.values())))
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
            value = self.operate(convert[node.conversion], value) if node.conversion in convert else value
            return self.operate(format, value, spec)
        if spec:
            raise CompileError("a run-time value cannot have a format specification")
        return self.settle(value, "shown")

    def _comprehend(self, generators: Sequence[ast.comprehension], result: Callable[[], Any]) -> Callable[[], Any]:
        """A function that evaluates the next item, or gives END."""

        def iterations(level: int) -> Iterator[Any]:
            if level == len(generators):
                yield self.settle(result(), "item")
                return
            for item in first if level == 0 else self.sequence(self.visit(generators[level].iter)):
                self.take(generators[level].target, item)
                if all(self.visit(condition) for condition in generators[level].ifs):
                    yield from iterations(level + 1)

        def step() -> Any:
            self.callers.append(self.frame)
            self.frame = frame
            try:
                with self.builder.eagerly(False):
                    return next(items, END)
            finally:
                self.frame = self.callers.pop()

        if isinstance(given := self.visit(generators[0].iter), range) and not generators[0].ifs:
            foresee(len(given))
        first, items = self.sequence(given), iterations(0)
        frame = Frame(self.frame.file, set(source.bound_names(g.target for g in generators)), self.frame.look_up)
        return step

    def on_ListComp(self, node: ast.ListComp) -> Any:
        return self.objects.made(list(_until_end(self._comprehend(node.generators, partial(self.visit, node.elt)))))

    def on_GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        step = self._comprehend(node.generators, partial(self.visit, node.elt))

        def resume(generator: Generator) -> Any:
            self.objects.advancing(generator)
            return self.objects.seen(step())

        return self.objects.made(Generator(resume))

    def on_DictComp(self, node: ast.DictComp) -> Any:
        step = self._comprehend(node.generators, lambda: tuple(self.operands(node.key, node.value)))
        return self.objects.made(dict(_until_end(step)))


def _until_end(step: Callable[[], Any]) -> Iterator[Any]:
    while (item := step()) is not END:
        yield item


def _spread(nodes: Sequence[ast.expr], values: Sequence[Any]) -> list[Any]:
    """The values of a display or an argument list, with the starred ones unpacked."""
    parts = (value if isinstance(node, ast.Starred) else [value] for node, value in zip(nodes, values, strict=True))
    return [item for part in parts for item in part]


def _is_ours(function: object) -> bool:
    """Whether it is one of the language's own functions or classes, which know when to read what they are given."""
    if isinstance(function, FunctionType):
        return bool(function.__globals__.get("__name__", "").partition(".")[0] == "corelane")
    return isinstance(function, type) and issubclass(function, Symbol)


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
