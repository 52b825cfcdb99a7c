"""Dispatch, for every language: a call is bound to parameters, keyed, and sent down the route that its key finds."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from operator import is_, itemgetter
from typing import Any

import numpy as np

from corelane.dataflow import collector
from corelane.dataflow.errors import ArgumentError, CompileError, Error, Span
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.guards.guards import Guards
from corelane.runtime.dispatch.arguments import Plan
from corelane.runtime.dispatch.dynamo import opaque, untraced
from corelane.runtime.dispatch.shortcuts import MISSED, RecordedCall, Shortcut
from corelane.runtime.dispatch.variants import SIMPLE, Variants, call_key
from corelane.runtime.driver.pipeline import Invocation
from corelane.runtime.memory.tensors import is_torch

ABSENT: Any = inspect.Parameter.empty
_UNKNOWN: Any = None, None


def blamed(error: Error) -> Error:
    """The error, pointing at the user's call if it is about the arguments. Its message has the line that matters."""
    error.span = error.span or (caller_span() if isinstance(error, ArgumentError) else None)
    return error.with_traceback(None)


def plain_signature(function: Callable[..., Any], what: str) -> inspect.Signature:
    signature, code = inspect.signature(function), function.__code__
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in signature.parameters.values()):
        raise CompileError(f"{what} cannot take *args or **kwargs", Span(code.co_filename, code.co_firstlineno))
    return signature


def bound(
    name: str, bind: Callable[..., inspect.BoundArguments], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Each parameter's value, which is ABSENT if a partial `bind` leaves it out."""
    try:
        call = bind(*args, **kwargs)
    except TypeError as error:
        raise ArgumentError(f"{name}(): {error}", caller_span()) from None
    call.apply_defaults()
    return {each: call.arguments.get(each, ABSENT) for each in call.signature.parameters}


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Route:
    """A plan, and the places of its tensors and scalars among a call's values. Those at `sizes` shaped the plan."""

    def __init__(self, plan: Plan, tensors: Sequence[int], scalars: Sequence[int], sizes: Sequence[int] = ()) -> None:
        self.plan, self.tensors, self.scalars, self.sizes = plan, tensors, scalars, sizes
        self.free = [n for n in scalars if n not in sizes]
        self.is_learnable = False  # only torch's and NumPy's tensors can be recognised at once
        self.pick_tensors, self.pick_scalars = _picker(tensors), _picker(scalars)

    def run(self, values: Sequence[Any], dry: bool = False) -> Any:
        return self.plan.run(self.pick_tensors(values), self.pick_scalars(values), dry)


class Dispatcher(ABC):
    """A kernel as a Python callable. A language gives its parameters, and makes the route for each new kind of call."""

    __name__: str
    _simple: frozenset[type] = SIMPLE

    def __init__(self, signature: inspect.Signature, at_launch: Sequence[bool], variants: Variants) -> None:
        """The parameters that are `at_launch` are scalars that are not compiled in."""
        parameters = signature.parameters.values()
        self.signature, self.at_launch, self._free = signature, at_launch, at_launch
        self._names = tuple(signature.parameters)
        self._positional = sum(parameter.kind is not parameter.KEYWORD_ONLY for parameter in parameters)
        self._defaults = tuple(parameter.default for parameter in parameters)
        self._variants, self._shortcut = variants, Shortcut()

    @abstractmethod
    def _route(self, values: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Route, Guards]:
        """Compile for this call, or find what was compiled. `values` has one for each parameter."""

    def _check_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Refuse a call whose arguments do not match the parameters."""
        bound(self.__name__, self.signature.bind, args, kwargs)

    def _renew_defaults(self) -> bool:
        """Read the function's defaults again, and say whether they were reassigned. That fails every guard."""
        function = vars(self).get("__wrapped__")
        signature = inspect.signature(function) if function else self.signature
        defaults = tuple(parameter.default for parameter in signature.parameters.values())
        if all(map(is_, defaults, self._defaults)):
            return False
        self.signature, self._defaults = signature, defaults
        return True

    @opaque
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self._shortcut.attempt(args, kwargs)
            return self._dispatch(args, kwargs) if result is MISSED else result
        except Error as error:
            raise blamed(error) from error.__cause__

    def lower(self, /, *args: Any, **kwargs: Any) -> Invocation:
        """What this call would launch. Nothing runs and nothing is written."""
        try:
            launch: Invocation = self._dispatch(args, kwargs, True)
        except Error as error:
            raise blamed(error) from error.__cause__
        return launch

    @untraced
    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any], dry: bool = False) -> Any:
        count, free, variants = len(args), self._free, self._variants
        rest = self._defaults[count:]
        values = [*args, *(map(kwargs.get, self._names[count:], rest) if kwargs else rest)]
        seen: dict[int, int] = {}
        key = call_key(values, free, self._simple, (count, *kwargs) if kwargs else count, seen)
        route, guards = variants.calls.get(key, _UNKNOWN)
        if route and guards.hold(seen):
            variants.streak = 0
        elif self._renew_defaults():
            return self._dispatch(args, kwargs, dry)
        else:
            strangers = kwargs.keys() - self._names[count:]
            if strangers or count > self._positional or any(value is ABSENT for value in values):
                self._check_call(args, kwargs)
            with collector.paused():
                route, guards = self._route(values, args, kwargs)
            route.is_learnable = not guards.doubt and all(
                is_torch(x) or isinstance(x, np.ndarray) for x in route.pick_tensors(values)
            )
            if not dry:
                variants.launched_anew(self._names, key)
            if strangers:  # the language accepts them, and the key lacks their values
                return route.run(values, dry)
            if any(free[n] for n in route.sizes):  # likewise, but later keys will have these
                self._free = [is_free and n not in route.sizes for n, is_free in enumerate(self._free)]
            else:
                variants.add_call(key, route, guards)
        result = route.plan.run(route.pick_tensors(values), route.pick_scalars(values), dry)
        if route.is_learnable and not dry and variants.streak < 2 and self._shortcut.is_due():
            keywords = {name: self._names.index(name) for name in kwargs}
            call = RecordedCall(values, route.tensors, route.free, count, keywords)
            launch = route.plan.flattened(route.tensors, route.scalars, len(values))
            self._shortcut.learn(call, route.run, launch, guards)
        return result
