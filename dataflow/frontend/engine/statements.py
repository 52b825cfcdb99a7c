"""The statement half of the engine, which walks a function's syntax tree and emits IR.

Whatever depends only on constants happens now. Whatever depends on a run-time value becomes a statement. A language
subclasses `Engine` to change what names and statements mean.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count, islice
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine import source
from corelane.dataflow.frontend.engine.blocks import View
from corelane.dataflow.frontend.engine.builder import CALL_STEPS, Builder, NeedsConstant, foresee
from corelane.dataflow.frontend.engine.evaluator import BINARY, Evaluator
from corelane.dataflow.frontend.engine.frames import Call, Closure, Exit, Frame, OpenLoop
from corelane.dataflow.frontend.engine.intrinsics import Text, assertion
from corelane.dataflow.frontend.engine.loops import Loop, Range
from corelane.dataflow.frontend.engine.merging import Unusable, Widenings, holds, move_all, phi_for
from corelane.dataflow.frontend.engine.native import Countdown
from corelane.dataflow.frontend.engine.reachability import CONTAINERS
from corelane.dataflow.frontend.engine.values import Symbol
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import bool_

UNROLL_LIMIT = 256  # the longest range that is unrolled, unasked, for a body that needs its index as a constant
ASKED_UNROLL_LIMIT = 4096  # the most iterations of a loop over a Python sequence
CALL_LIMIT = 40
_RETRACES = 8  # how often a name's type may widen in one loop

_RESTLESS = Unusable("keeps changing its type in this loop")


class Engine(Evaluator):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        builder.engine = self
        self._numbers = count()
        self._widenings = Widenings()

    def inline(self, closure: Closure, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Compile a call in place, and give its result."""
        with self.builder.eagerly(False):
            return self._inline(closure, args, kwargs)

    def _inline(self, closure: Closure, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if len(self._calls) >= CALL_LIMIT:
            raise CompileError("this recursion does not end while the kernel is compiled", hint="Use a loop.")
        node, builder = closure.node, self.builder
        builder.wish = None
        builder.count_step(CALL_STEPS)
        arguments = {name: self.settle(value, name) for name, value in closure.arguments(args, kwargs).items()}
        if node.args.kwarg:
            extra = self.objects.made(arguments[node.args.kwarg.arg])
            extra.update({name: self.settle(value, name) for name, value in extra.items()})
        statements = (
            node.body if isinstance(node, ast.FunctionDef) else [ast.copy_location(ast.Return(node.body), node)]
        )
        outer, call = getattr(self, "frame", None), Call(self.objects.scope, next(self._numbers), [args, kwargs])
        self.frame = Frame(closure.file, {*arguments, *source.local_names(node)}, closure.outer, arguments)
        self._calls.append(call)
        self.callers += [outer] if outer else []
        try:
            body = builder.hole()
            with builder.nested(body):
                if self.run(statements) is None:
                    self._returning(None)
            return self._finish(call, body)
        finally:
            self._calls.pop()
            if outer:
                self.frame = self.callers.pop()

    def _returning(self, value: Any) -> None:
        call = self._calls[-1]
        call.results.append((self.builder.hole(), value))
        call.endings.append(dict(self.frame.locals))

    def _finish(self, call: Call, body: list[ir.Stmt]) -> Any:
        if call.returned:  # the body becomes a loop that runs once, so that a `return` can break out of it
            span = self.builder.span
            once = ir.While(ex.TRUE, (*body, ir.Break(span=span)), span=span)
            body[:] = [ir.Assign(call.returned, ex.FALSE, span=span), once]
        for name in {name for values in call.endings[1:] for name in {*values, *call.endings[0]}}:  # for its closures
            if any(values.get(name) is not call.endings[0].get(name) for values in call.endings):
                self.frame.locals[name] = Unusable("has a value that depends on where its function returned")
        if not call.results:
            return None
        phi = phi_for([value for _, value in call.results], "result")
        if isinstance(phi, Unusable):
            raise NeedsConstant(f"the result {phi.reason}", hint=phi.hint)
        for hole, value in call.results:
            with self.builder.nested(hole):
                move_all([(phi, value)], self.values_besides(self.frame.own))
        return phi

    def run(self, statements: Sequence[ast.stmt]) -> Exit | None:
        for n, statement in enumerate(statements):
            rest = statements[n + 1 :]
            if isinstance(statement, ast.If) and rest and self._in_tail() and _always_returns(statement.body):
                # What follows is this `if`'s other branch, which spares the `return` a jump.
                joined = ast.If(statement.test, statement.body, [*statement.orelse, *rest])
                return self._statement(ast.copy_location(joined, statement), last=True)
            if (ending := self._statement(statement, last=not rest)) is not None:
                return ending
        return None

    def _statement(self, statement: ast.stmt, last: bool) -> Exit | None:
        call = self._calls[-1]
        call.pending += not last
        try:
            ending: Exit | None = self.visit(statement)
        finally:
            call.pending -= not last
        return ending

    def _in_tail(self) -> bool:
        """Whether the function ends when the statements being run do."""
        call = self._calls[-1]
        return not (call.pending or call.loops or call.managers)

    # Assignment.

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name():
                self.bind(target.id, value)
            case ast.Tuple() | ast.List():
                for part, item in zip(target.elts, self._unpacked(target.elts, value), strict=True):
                    self.assign(part.value if isinstance(part, ast.Starred) else part, item)
            case ast.Subscript():
                steps = lambda: value, partial(self.visit, target.value), partial(self.visit, target.slice)
                value, container, key = self.in_order(steps)
                self._set_item(container, key, value)
            case _:
                raise CompileError("a program cannot assign to an attribute", hint="Use a local name.")

    def bind(self, name: str, value: Any) -> None:
        self.frame.locals[name] = self.settle(value, name)

    def _unpacked(self, targets: Sequence[ast.expr], value: Iterable[Any]) -> list[Any]:
        star = next((n for n, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
        items = list(islice(self.iterate(value), len(targets) + 1 if star is None else None))
        if star is not None and len(items) >= len(targets) - 1:
            end = len(items) - (len(targets) - 1 - star)
            items[star:end] = [self.objects.made([self.settle(item, "item") for item in items[star:end]])]
        if len(items) != len(targets):
            given = len(value) if isinstance(value, Sized) else len(items) if len(items) < len(targets) else "more"
            raise CompileError(f"cannot unpack {given} values into {len(targets)} names")
        return [self.settle(item, _name(target) or "item") for target, item in zip(targets, items, strict=True)]

    def _set_item(self, container: Any, key: Any, value: Any) -> None:
        if isinstance(container, Symbol):
            container[key] = value  # type: ignore[index]
        elif isinstance(container, CONTAINERS):
            self.change(container, partial(operator.setitem, container), (key, value), {})
        else:
            self.objects.changing(container)
            self.native(operator.setitem, container, key, value)

    def _value_for(self, target: ast.expr | None, node: ast.expr) -> Any:
        self.builder.wish = _name(target) if isinstance(node, ast.Call) else None
        self.wishes.update(_unpacked_names(target, node))
        value = self.visit(node)
        self.builder.wish = None
        return value

    def on_Assign(self, node: ast.Assign) -> None:
        value = self._value_for(node.targets[0], node.value)
        if len(node.targets) > 1:
            value = self.settle(value, _name(node.targets[0]) or "value")
        for target in node.targets:
            self.assign(target, value)

    def on_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self._value_for(node.target, node.value))

    def on_AugAssign(self, node: ast.AugAssign) -> None:
        name = BINARY[type(node.op)]
        if isinstance(node.target, ast.Subscript):
            container, key = self.operands(node.target.value, node.target.slice)
            steps = lambda: key, partial(self.item, container, key), partial(self.visit, node.value)
            key, old, value = self.in_order(steps)
            new = self.updated(name, old, value)
            if not (new is old and isinstance(container, CONTAINERS)):  # a list's block changes, and the list does not
                self._set_item(container, key, new)
        else:
            self.assign(node.target, self.updated(name, *self.operands(node.target, node.value)))

    def updated(self, name: str, old: Any, value: Any) -> Any:
        """`old += value`, or another of Python's operators by its name."""
        operation = getattr(operator, f"__i{name}__")
        if isinstance(old, CONTAINERS):
            return self.change(old, partial(operation, old), (value,), {})
        return self.operate(operation, old, value)

    # Simple statements.

    def on_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def on_Pass(self, node: ast.Pass) -> None:
        pass

    def on_FunctionDef(self, node: ast.FunctionDef) -> None:
        function: Any = self.closure(node)
        for decorator in reversed(node.decorator_list):
            function = self.call(self.visit(decorator), [function], {})
        self.bind(node.name, function)

    def on_Assert(self, node: ast.Assert) -> Exit | None:
        truth = self.truth(self.visit(node.test))
        if truth is True:
            return None
        with self.builder.nested() as body, nullcontext() if truth is False else self.objects.conditional():
            said = self.visit(node.msg) if node.msg else ast.unparse(node.test)
        if not isinstance(truth, bool) and not self.builder.only_defines(body):  # only a failure evaluates the message
            with self.builder.when(ex.op("not", truth)):
                self.builder.extend(body)
                self.builder.emit(assertion(ex.FALSE, said.parts if isinstance(said, Text) else [said]))
            return None
        self.builder.extend(body)
        parts = said.parts if isinstance(said, Text) else [said]
        if truth is False and self.is_unconditional:
            raise CompileError(f"assertion failed: {''.join(map(str, parts))}")
        self.builder.emit(assertion(truth or ex.FALSE, parts))
        return Exit.JUMPED if truth is False and self._in_tail() else None  # such an ending needs no result

    def on_Raise(self, node: ast.Raise) -> None:
        if node.exc is None or not self.is_unconditional:
            raise CompileError("`raise` cannot depend on the run", hint="Use `assert`.")
        raise self.visit(node.exc)

    def on_With(self, node: ast.With) -> Exit | None:
        managers = self._calls[-1].managers
        opened = len(managers)
        try:
            for item in node.items:
                manager = self._value_for(item.optional_vars, item.context_expr)
                if not isinstance(manager, Symbol) or not hasattr(manager, "__enter__"):
                    raise CompileError(f"`with` cannot be compiled for a {type(manager).__name__}")
                value = manager.__enter__()
                managers.append((manager, source.span_of(item.context_expr, self.frame.file)))
                if item.optional_vars:
                    self.assign(item.optional_vars, value)
            ending = self.run(node.body)
            if ending is not Exit.JUMPED:
                self._close(opened)
            return ending
        finally:
            del managers[opened:]

    def _close(self, keep: int) -> None:
        """Emit the exits of the open `with` items past the first `keep`."""
        span = self.builder.span
        for manager, opened_at in reversed(self._calls[-1].managers[keep:]):
            self.builder.span = opened_at
            manager.__exit__(None, None, None)
        self.builder.span = span

    # Branches and jumps.

    def on_If(self, node: ast.If) -> Exit | None:
        truth = self.truth(self.visit(node.test))
        if isinstance(truth, bool):
            return self.run(node.body if truth else node.orelse)
        before, bodies, arrivals = self.frame.locals, [], []
        for branch in (node.body, node.orelse):
            self.frame.locals = dict(before)
            with self.builder.nested() as body, self.objects.conditional():
                ending = self.run(branch)
                if ending is None and self._in_tail():
                    self._returning(None)
                elif ending is None:
                    arrivals.append((body, self.frame.locals))
            bodies.append(body)
        self.frame.locals = self._merged(arrivals) if arrivals else before
        self.builder.emit(ir.If(truth, tuple(bodies[0]), tuple(bodies[1])))
        return None if arrivals else Exit.JUMPED

    def _merged(self, arrivals: Sequence[tuple[list[ir.Stmt], dict[str, Any]]]) -> dict[str, Any]:
        missing = Unusable("is assigned in only one branch of a run-time `if`", "Give it a value before the `if`.")
        names = dict.fromkeys(name for _, values in arrivals for name in values)
        phis = {name: phi_for([values.get(name, missing) for _, values in arrivals], name) for name in names}
        for body, values in arrivals:
            self.frame.locals = values
            others = self.values_besides([name for name, phi in phis.items() if phi is not values.get(name)])
            with self.builder.nested(body):
                move_all([(phi, values.get(name)) for name, phi in phis.items()], others)
        return phis

    def on_Return(self, node: ast.Return) -> Exit:
        call = self._calls[-1]
        value = self.settle(self.visit(node.value), "result") if node.value else None
        self._returning(value)
        if self.objects.scope is call.scope or self._in_tail():
            return Exit.RETURN
        if any(loop.independent for loop in call.loops):
            raise CompileError("cannot `return` from a parallel loop")
        if any(loop.is_nest for loop in call.loops):
            raise CompileError("cannot `return` from a loop over several axes", hint="Write one loop for each.")
        call.returned = call.returned or ir.Var(self.builder.names.fresh("returned"), bool_)
        call.jumps += 1
        self.builder.emit(ir.Assign(call.returned, ex.TRUE))
        self._break_out()
        return Exit.JUMPED

    def _break_out(self) -> None:
        """Leave the innermost loop of the IR, on the way out of the function."""
        loops = [loop for loop in self._calls[-1].loops if loop.phis is not None]
        self._close(loops[-1].managers if loops else 0)
        self.builder.emit(ir.Break())

    def on_Break(self, node: ast.Break | ast.Continue) -> Exit:
        loop, leaves = self._calls[-1].loops[-1], isinstance(node, ast.Break)
        if loop.phis is None and self.objects.scope is loop.scope:
            return Exit.BREAK if leaves else Exit.CONTINUE
        if loop.phis is None or loop.independent:
            kind = "a parallel" if loop.independent else "an unrolled"
            raise CompileError(f"{kind} loop cannot be cut short at run time", hint="Put the rest under an `if`.")
        loop.broken |= leaves
        self._pass_on(loop)
        self._close(loop.managers)
        self.builder.emit(ir.Break() if leaves else ir.Continue())
        return Exit.JUMPED

    on_Continue = on_Break

    # Loops.

    def on_For(self, node: ast.For) -> Exit | None:
        if node.orelse:
            raise CompileError("a loop's `else` cannot be compiled")
        items = self.visit(node.iter)
        if isinstance(items, Loop):
            self.use_up(items)
            self._loop(node, items if isinstance(items, Range) else items.bound("bound"))  # its body may write them
            return None
        if isinstance(items, Countdown):
            self.objects.spend(items)
            items = items.rest
        if not isinstance(items, range):
            return self._unroll(node, self.sequence(items), len(items) if type(items) in (tuple, list) else 0)
        if not items:
            return None
        undo = self._checkpoint()
        try:
            self._loop(node, Range(items.start, items.stop, items.step))
            return None
        except NeedsConstant:
            if items[UNROLL_LIMIT:]:
                raise
        undo()
        return self._unroll_range(node, items)

    def _unroll_range(self, node: ast.For, items: range) -> Exit | None:
        """Unroll a loop that was not written to be."""
        return self._unroll(node, items, len(items))

    def on_While(self, node: ast.While) -> Exit | None:
        if node.orelse:
            raise CompileError("a loop's `else` cannot be compiled")
        undo = self._checkpoint()
        try:
            loop = self._loop(node, None)
        except NeedsConstant as error:
            undo()
            return self._unroll_while(node, self._constant_iterations(node.test, error))
        endless = isinstance(node.test, ast.Constant) and node.test.value and not loop.broken
        return Exit.JUMPED if endless else None

    def _constant_iterations(self, test: ast.expr, otherwise: CompileError) -> Iterator[None]:
        """An item for each iteration of a `while`, as long as its test is a constant."""
        for _ in range(UNROLL_LIMIT + 1):
            truth = self.truth(self.visit(test))
            if truth is False:
                return
            if truth is not True or isinstance(test, ast.Constant):
                break
            yield None
        raise otherwise

    def _unroll_while(self, node: ast.While, iterations: Iterable[object]) -> Exit | None:
        loop = ast.For(ast.Tuple([], ast.Store()), node.test, node.body, [], None)
        return self._unroll(ast.copy_location(loop, node), (() for _ in iterations))

    def _checkpoint(self, forget_jumps: bool = True) -> Callable[[], None]:
        """A function that forgets the assignments and returns compiled since now."""
        frame, call = self.frame, self._calls[-1]
        values, results, returned = dict(frame.locals), len(call.results), call.returned

        def undo() -> None:
            frame.locals = dict(values)
            del call.results[results:]
            if forget_jumps:
                call.returned = returned

        return undo

    def _unroll(self, node: ast.For, items: Iterable[Any], length: int = 0) -> Exit | None:
        call = self._calls[-1]
        loop = OpenLoop(self.objects.scope, len(call.managers))
        if length and not any(isinstance(s, ast.Break | ast.Continue | ast.Return) for s in source.in_scope(node.body)):
            around = call.loops[-1].iterations if call.loops and node in call.loops[-1].body else 1
            loop.body, loop.iterations = node.body, around * length
            foresee(loop.iterations)
        call.loops.append(loop)
        try:
            for iteration, item in enumerate(items):
                if iteration == ASKED_UNROLL_LIMIT:
                    raise CompileError(
                        f"this loop would be unrolled more than {iteration} times", hint="Loop over a range."
                    )
                self.take(node.target, item)
                ending = self.run(node.body)
                if ending is Exit.BREAK:
                    break
                if ending not in (None, Exit.CONTINUE):
                    return ending
            return None
        finally:
            call.loops.pop()

    def carried(self, node: ast.For | ast.While) -> list[str]:
        """The names that have a value before a loop and may get another in it."""
        targets = source.bound_names([node.target]) if isinstance(node, ast.For) else {}
        values = self.frame.locals
        return [
            name
            for name, rebinds in source.bound_names(node.body).items()
            if name in values and name not in targets and (rebinds or not isinstance(values[name], View))
        ]

    def _loop(self, node: ast.For | ast.While, items: Loop | None) -> OpenLoop:
        """Compile the body until every name that it passes on has a phi that fits."""
        call, builder, undo = self._calls[-1], self.builder, self._checkpoint(forget_jumps=False)
        initial = {name: self.frame.locals[name] for name in self.carried(node)}
        independent, jumps = bool(items and items.independent), call.jumps
        if independent:
            reason = "changes inside a parallel loop, whose iterations cannot pass values on"
            initial = dict.fromkeys(initial, Unusable(reason, "Use range(), or a reduction."))
        others = self.values_besides(source.bound_names([node]))
        with self._widenings.of(node, self.frame.locals) as misfits:
            while True:
                phis = {name: phi_for([value, *misfits.get(name, ())], name) for name, value in initial.items()}
                loop = OpenLoop(self.objects.scope, len(call.managers), phis, initial, others, independent=independent)
                loop.is_nest = bool(items and items.is_nest)
                with builder.nested() as statements, self._widenings.attempt():
                    move_all([(phis[name], value) for name, value in initial.items()], loop.others)
                    self.frame.locals.update(phis)
                    self._iterations(node, items, loop)
                undo()
                if not loop.misfits:
                    break
                for name, value in loop.misfits.items():
                    seen = misfits.setdefault(name, [])
                    seen.append(value if len(seen) < _RETRACES else _RESTLESS)
        call.results += loop.results
        builder.hole().extend(statements)
        inside = Unusable("is assigned inside a loop, and may have no value after it", "Give it one before the loop.")
        for name, rebinds in source.bound_names([node]).items():
            if rebinds or name not in self.frame.locals:
                self.frame.locals[name] = inside
        if isinstance(node, ast.For):
            index = Unusable("is a loop's index, and has no value after it", "Assign it to another name in the loop.")
            self.frame.locals.update(dict.fromkeys(source.bound_names([node.target]), index))
        self.frame.locals.update(phis)
        if call.returned and call.jumps > jumps:
            with builder.when(call.returned):
                self._break_out()
        return loop

    def _iterations(self, node: ast.For | ast.While, items: Loop | None, loop: OpenLoop) -> None:
        call = self._calls[-1]
        results = len(call.results)
        call.loops.append(loop)
        try:
            with self.objects.conditional(repeats=True), self._header(node, items):
                if self.run(node.body) is None:
                    self._pass_on(loop)
        finally:
            call.loops.pop()
        loop.results = call.results[results:]

    @contextmanager
    def _header(self, node: ast.For | ast.While, items: Loop | None) -> Iterator[None]:
        builder = self.builder
        if isinstance(node, ast.For):
            assert items is not None
            with items.iterations(*source.bound_names([node.target])) as value:
                self.assign(node.target, value)
                yield
            return
        with builder.nested() as body:
            truth = self.truth(self.visit(node.test))
            condition = ex.const(truth, bool_) if isinstance(truth, bool) else truth
            if body:  # the test needs statements of its own, so it moves into the loop
                builder.emit(ir.If(ex.op("not", condition), (ir.Break(span=builder.span),)))
                condition = ex.TRUE
            yield
        builder.emit(ir.While(condition, tuple(body)))

    def _pass_on(self, loop: OpenLoop) -> None:
        """At the end of an iteration, put the names' values where the next iteration will look for them."""
        assert loop.phis is not None
        values = {name: self.frame.locals[name] for name in loop.phis}
        loop.misfits |= {n: v for n, v in values.items() if not holds(loop.phis[n], loop.initial[n], v)}
        if not loop.misfits:
            move_all([(loop.phis[name], value) for name, value in values.items()], loop.others)


def _name(target: ast.expr | None) -> str | None:
    return target.id if isinstance(target, ast.Name) else None


def _unpacked_names(target: ast.expr | None, value: ast.expr) -> Iterator[tuple[ast.expr, Iterator[str | None]]]:
    """The calls in the value of `a, b = f(), g()` or `a, b = (f() for ...)`, each with the names of its results."""
    if not isinstance(target, ast.Tuple | ast.List) or any(isinstance(each, ast.Starred) for each in target.elts):
        return
    if isinstance(value, ast.GeneratorExp | ast.ListComp):
        yield value.elt, map(_name, target.elts)
    elif isinstance(value, ast.Tuple | ast.List) and not any(isinstance(each, ast.Starred) for each in value.elts):
        for part, item in zip(target.elts, value.elts, strict=False):
            yield item, iter([_name(part)])
            yield from _unpacked_names(part, item)


def _always_returns(statements: Sequence[ast.stmt]) -> bool:
    return bool(statements) and isinstance(statements[-1], ast.Return)
