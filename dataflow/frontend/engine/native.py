"""The boundary with plain Python, which the engine calls for whatever it does not compile.

Two things hold at it. No lazy value crosses: arguments are read first, and what Python computes from them is read at
once, so that whatever it keeps, anywhere, is a value of that moment. And what it changes answers to `Ownership`.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from types import BuiltinFunctionType, MethodType
from typing import Any

from corelane.dataflow.frontend.engine.builder import CALL_STEPS, Builder
from corelane.dataflow.frontend.engine.frames import Call
from corelane.dataflow.frontend.engine.ownership import Ownership
from corelane.dataflow.frontend.engine.reachability import CONTAINERS, is_builtin_type, is_constant, is_numpy, reachable
from corelane.dataflow.frontend.engine.values import Scalar, Symbol

END: Any = object()
_INSPECTING = (isinstance, issubclass, callable, id)  # they run no code of their arguments'
_CONSUMING = (len, sum, tuple, type, math.prod)  # they leave a list as it is, and put nothing where it can change
_ARITHMETIC = (abs, divmod, pow, range, slice, int, float, bool, round, min, max)
_READERS = {
    *("copy", "count", "index", "get", "keys", "values", "items"),
    *("union", "intersection", "difference", "symmetric_difference", "isdisjoint", "issubset", "issuperset"),
}


class Generator(Iterator[Any]):
    """A generator expression. The engine evaluates each item when it is asked for."""

    def __init__(self, step: Callable[[Generator], Any]) -> None:
        self._step = step

    def __next__(self) -> Any:
        if (item := self._step(self)) is END:
            raise StopIteration
        return item


class Countdown(Iterator[int]):
    """A reversed range, which a `for` can still run over at run time."""

    def __init__(self, items: range) -> None:
        self.rest = items[::-1]

    def __next__(self) -> int:
        if not self.rest:
            raise StopIteration
        first, self.rest = self.rest[0], self.rest[1:]
        return first


_SAMPLES: tuple[Any, ...] = ((), [], range(0), {}, {}.values(), {}.items())
_PASSIVE = {  # iterators that call nothing
    *(Generator, Countdown, zip, enumerate, itertools.product, itertools.islice, itertools.count, itertools.repeat),
    *(type(make(items)) for make in (iter, reversed) for items in _SAMPLES),
}


def is_lazy(value: object) -> bool:
    """Whether a value may hold a read that has not happened yet. Nothing that can change ever does."""
    if type(value) is tuple:
        return any(map(is_lazy, value))
    if isinstance(value, slice):
        return is_lazy((value.start, value.stop, value.step))
    return isinstance(value.__self__ if isinstance(value, MethodType) else value, Symbol)


def is_plain(value: object) -> bool:
    """Whether it is a number, a string, one of the language's objects or the like, or a tuple of these."""
    return all(map(is_plain, value)) if type(value) is tuple else is_constant(value)


class Native:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._calls: list[Call] = []
        self.objects = Ownership(self._calls, builder.taken)

    @property
    def is_unconditional(self) -> bool:
        """Whether what is being compiled runs exactly once."""
        return self.objects.is_unconditional

    def settle(self, value: Any, name: str, read: Callable[[Any, str], Any] | None = None) -> Any:
        """Evaluate now whatever is lazy in a value that is being kept."""
        if isinstance(value, Symbol):
            return read(value, name) if read else value.bound(name)
        if not is_lazy(value):
            return value
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self.settle(value.__self__, name, read))
        if isinstance(value, slice):
            parts = value.start, value.stop, value.step
            is_steady = all(self.builder.is_steady(x.expr) if isinstance(x, Scalar) else not is_lazy(x) for x in parts)
            return value if is_steady else slice(*self.settle(parts, name, read))
        return tuple(self.settle(part, name, read) for part in value)

    def passed(self, value: Symbol, name: str) -> Any:
        """What plain Python gets for one of the language's objects."""
        return value.bound(name)

    def native(self, function: Any, *args: Any, attribute: str = "", named: dict[str, Any] | None = None) -> Any:
        """Call anything, as plain Python."""
        self.builder.count_step(CALL_STEPS // 4)
        read = None if function in CONTAINERS else self.passed
        args = self.settle(args, "item", read)
        named = {name: self.settle(value, name, read) for name, value in (named or {}).items()}
        with self.objects.watching([function, *args, *named.values()], attribute) as results, self.builder.eagerly():
            results.append(function(*args, **named))
        return results[0]

    def operate(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Apply one of Python's operators."""
        is_direct = is_plain(operands) and not (isinstance(operands[0], str) and is_lazy(operands))
        return function(*operands) if is_direct else self.native(function, *operands)

    def builtin(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call what is not written in Python. A few calls are known to need no watching, which would cost more."""
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        if isinstance(owner, CONTAINERS) and name not in _READERS and not name.startswith("__"):
            return self.change(owner, function, args, kwargs)
        if type(owner) is dict and name == "get" and is_plain(args[0]):
            return function(*args)
        if function is next and not self.objects.was_made(args[0]):
            self.objects.changing(args[0])
        if function is reversed and isinstance(args[0], range):
            return self.objects.made(Countdown(args[0]))
        if function in _INSPECTING or (function is len and type(args[0]) in CONTAINERS):
            return function(*args, **kwargs)
        if function in (getattr, hasattr) and len(args) > 1 and isinstance(args[1], str) and not is_plain(args[0]):
            return self.native(function, *args, attribute=args[1])
        given = [tuple(arg) if type(arg) is list and function in _CONSUMING else arg for arg in args]
        is_operator = isinstance(function, BuiltinFunctionType) and function.__module__ in ("math", "_operator")
        if is_operator or function in (*_CONSUMING, *_ARITHMETIC, getattr, hasattr):
            if is_plain((*given, *kwargs.values())):
                return function(*args, **kwargs)
        return self.native(function, *args, named=kwargs)

    def change(self, container: Any, method: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a method that changes a list, dict, set or deque, and none of its items."""
        self.objects.changing(container)
        args, kwargs = self.settle(tuple(args), "item"), {name: self.settle(x, name) for name, x in kwargs.items()}
        with self.objects.watching([*args, *kwargs.values()]), self.builder.eagerly():
            return method(*args, **kwargs)

    def attribute(self, value: Any, name: str) -> Any:
        if is_plain(value) or type(value) in CONTAINERS:
            return getattr(value, name)
        if is_numpy(value) and name == "flat":  # a new iterator each time
            return self.objects.made(value.flat)
        found = inspect.getattr_static(value, name, END)
        if _is_data(found) and (found is not END or inspect.ismodule(value) or _is_layer(value)):
            return getattr(value, name)
        return self.native(getattr, value, name, attribute=name)

    def item(self, container: Any, key: Any) -> Any:
        if (type(container) is list and isinstance(key, slice)) or (is_numpy(container) and container.dtype != object):
            return self.objects.made(container[key])  # a change to a view shows in its base, which has its own owner
        is_simple = type(container) in (tuple, list, dict) and (is_plain(key) or isinstance(key, slice))
        if is_simple or isinstance(container, Symbol) or hasattr(container, "tolist"):
            return container[key]
        return self.operate(_item, container, key)

    def iterate(self, items: Any) -> Iterator[Any]:
        """The items, each taken when it is asked for."""
        step: Callable[[], Any]
        if type(items) is list:
            step = partial(self._advance_in, items, iter(items))
        elif isinstance(items, Symbol) or type(items) in (tuple, range, str, *CONTAINERS):
            step = partial(next, iter(items), END)
        else:
            iterator = self.native(iter, items)
            sources = [each for each in reachable([iterator]) if isinstance(each, Iterator)]
            step = partial(self.native, next, iterator, END)
            if sources and _PASSIVE.issuperset(map(type, sources)):
                step = partial(self._advance, iterator, sources)
        return self._counted(step)

    def _advance(self, iterator: Iterator[Any], sources: list[Iterator[Any]]) -> Any:
        for source in sources:
            self.objects.advancing(source)
        return next(iterator, END)

    def _advance_in(self, items: list[Any], iterator: Iterator[Any]) -> Any:
        self.objects.check_fresh(items)
        return next(iterator, END)

    def _counted(self, step: Callable[[], Any]) -> Iterator[Any]:
        while (item := step()) is not END:
            self.builder.count_step()
            yield item


def _is_data(member: object) -> bool:
    """Whether reading a class's member runs none of the user's code. A cached property gives one value for good."""
    if isinstance(member, cached_property) or not hasattr(type(member), "__get__"):
        return True
    return is_builtin_type(type(member)) and not isinstance(member, property)


def _is_layer(value: object) -> bool:
    """Whether torch finds its other attributes, which only looks them up. Watching a whole model would cost more."""
    return getattr(getattr(type(value), "__getattr__", None), "__module__", None) == "torch.nn.modules.module"


def _item(container: Any, key: Any) -> Any:
    return container[key]
