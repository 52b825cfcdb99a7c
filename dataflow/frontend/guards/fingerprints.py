"""Structural hashing of Python's heap: keys that are equal only for values that a trace cannot tell apart.

Data counts by its type and contents. Classes, modules and members of enums count by identity, and guards watch what
is in them. So does an opaque object, whose state cannot be read, and for which no guard can vouch.
"""

from __future__ import annotations

import array
import os
import struct
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields
from enum import Enum
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Any, NamedTuple

from corelane.dataflow.frontend.engine.dependencies import is_array, is_table
from corelane.dataflow.frontend.engine.values import Scalar
from corelane.dataflow.frontend.guards.libraries import is_exported, package_of

Seen = dict[int, int]
"""The mutable objects that one walk has met, numbered in order by their ids. It lasts no longer than they do."""

MISSING: Any = object()
PLAIN = frozenset([int, str, type(None)])  # types whose values are their own keys
_LARGE = 4096  # an array with more elements is data, not a table of constants, and counts by identity
_WORD = struct.calcsize("P")
_bits = struct.Struct("d").pack
_tokens: dict[int, object] = {}  # stand for large arrays, which a key must not keep alive, until those are freed

Contents = tuple[object, Sequence[Any]]
"""What an object holds besides its attributes: something to compare, and other objects."""


def identity(value: object) -> object:
    """Equal only for the very same object, which it keeps alive. A bound method compares its `self` that way."""
    return types.MethodType(id, value)


def cell_value(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def opaque(value: object) -> Contents:
    return identity(value), ()


def _stateless(value: object) -> Contents:
    return identity(value), ()


def _nothing(value: object) -> Contents:
    return None, ()


def _itself(value: object) -> Contents:
    return value, ()


def _record(value: Any) -> Contents:
    """One of the language's frozen dataclasses, which may yet hold a list or a dict."""
    try:
        hash(value)
    except TypeError:
        return None, [getattr(value, field.name) for field in fields(value)]
    return value, ()


def _printed(value: object) -> Contents:
    return repr(value), ()


def _items(base: Any) -> Callable[[Any], Contents]:
    return lambda value: (None, [*base.__iter__(value)])


def _entries(base: Any) -> Callable[[Any], Contents]:
    return lambda value: (None, [*base.keys(value), *base.values(value)])


def _buffer(value: Any) -> Contents:
    with memoryview(value) as view:
        return (view.format, view.shape, view.tobytes()), ()


def _array(value: Any) -> Contents:
    shape = tuple(value.shape)
    if value.nbytes > _LARGE * value.itemsize and type(value).__weakrefoffset__ and not is_table(value):
        if id(value) not in _tokens:
            _tokens[id(value)] = object()
            weakref.finalize(value, _tokens.pop, id(value), None)
        return (value.dtype, shape, _layout(value), _tokens[id(value)]), ()
    if not hasattr(value, "tobytes"):
        elements = b"" if getattr(value, "is_meta", False) else value.flatten().tolist()
        packed = array.array("d", elements).tobytes() if elements and type(elements[0]) is float else repr(elements)
        return (value.dtype, shape, _layout(value), packed), ()
    if value.dtype.hasobject:
        return (value.dtype, shape), [value.tolist()]
    return (value.dtype, shape, _layout(value), value.tobytes()), ()


def _layout(array: Any) -> object:
    if hasattr(array, "requires_grad"):
        return array.device, array.stride(), array.requires_grad
    return getattr(array, "strides", None), getattr(getattr(array, "flags", None), "writeable", None)


def _function(value: types.FunctionType) -> Contents:
    cells = map(cell_value, value.__closure__ or ())
    parts = [value.__defaults__, value.__kwdefaults__, vars(value) or None, *cells]
    return (value.__code__, value.__name__, identity(value.__globals__)), parts


def _builtin(value: Any) -> Contents:
    return (value.__qualname__, getattr(value, "__module__", None)), [value.__self__]


_EMPTY: dict[None, None] = {}
_IMMUTABLE: dict[Any, Callable[[Any], Contents]] = {
    **dict.fromkeys([bool, type(None), types.CodeType], _itself),
    **dict.fromkeys([range, slice, complex, types.MethodType, staticmethod, classmethod, property], _nothing),
    **dict.fromkeys([types.BuiltinFunctionType, types.MethodWrapperType], _builtin),
    **dict.fromkeys([types.GenericAlias, types.UnionType], _nothing),
    **dict.fromkeys(["decimal.Decimal", "datetime.timedelta", "torch.finfo", "torch.iinfo"], _printed),
    **dict.fromkeys([PurePath, "torch.memory_format"], _printed),
    **dict.fromkeys(["re.Pattern", "numpy.dtype", "torch.dtype", "torch.device", "torch.layout"], _itself),
    **dict.fromkeys(
        ["operator.itemgetter", "operator.attrgetter", "operator.methodcaller"], lambda x: (None, x.__reduce__())
    ),
    "_struct.Struct": lambda value: (value.format, ()),
    int: lambda value: (int.__index__(value), ()),
    float: lambda value: (_bits(value), ()),
    str: lambda value: (str.__str__(value), ()),
    bytes: lambda value: (bytes.__bytes__(value), ()),
    **dict.fromkeys([tuple, "torch.Size"], _items(tuple)),
    frozenset: _items(frozenset),
}
_MUTABLE: dict[Any, Callable[[Any], Contents]] = {
    **{base: _items(base) for base in (list, set, *map(type, (_EMPTY.keys(), _EMPTY.values(), _EMPTY.items())))},
    **{base: _entries(base) for base in (dict, defaultdict, OrderedDict, types.MappingProxyType)},
    **dict.fromkeys([bytearray, memoryview, array.array], _buffer),
    **dict.fromkeys([object, partial, types.SimpleNamespace], _nothing),
    deque: lambda value: (value.maxlen, [*deque.__iter__(value)]),
    weakref.ref: lambda value: (None, [value()]),
}
_STATELESS = (
    *(type, types.ModuleType, Enum, types.EllipsisType, types.NotImplementedType, type(lru_cache(len))),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType),
)
_STATELESS_NAMES = ("logging.Logger", "collections._tuplegetter", "_collections._tuplegetter", "numpy.ufunc")


class Reader(NamedTuple):
    """How to read all the state of one class's instances."""

    contents: Callable[[Any], Contents]
    is_mutable: bool = False
    slots: tuple[Any, ...] = ()
    has_dict: bool = False

    def attributes(self, value: object) -> list[tuple[str, object]]:
        found = list(object.__getattribute__(value, "__dict__").items()) if self.has_dict else []
        for slot in self.slots:
            with suppress(AttributeError):
                found.append((slot.__name__, slot.__get__(value)))
        return found


_BY_IDENTITY = Reader(_stateless)


@lru_cache(maxsize=1024)
def reader_of(kind: Any) -> Reader:
    names = {f"{base.__module__}.{base.__name__}": base for base in kind.__mro__}
    if kind is object or issubclass(kind, _STATELESS) or not names.keys().isdisjoint(_STATELESS_NAMES):
        return _BY_IDENTITY
    if kind is types.FunctionType:
        return Reader(_function, True)
    if kind is type(os.environ):
        return Reader(lambda environ: (tuple(environ._data.items()), ()), True)
    if issubclass(kind, Scalar):  # a tile program's dynamic size
        return Reader(lambda scalar: (scalar.expr, ()))
    if package_of(kind.__module__) == "corelane":
        if any("__call__" in vars(base) for base in kind.__mro__) and not issubclass(kind, str):
            return _BY_IDENTITY  # a kernel, or one of the language's functions
        if getattr(vars(kind).get("__dataclass_params__"), "frozen", False):
            return Reader(_record)
    if is_array(kind):
        is_scalar = "numpy.generic" in names and "numpy.void" not in names
        return Reader(_array, not is_scalar, has_dict=bool(kind.__dictoffset__))
    name, base = next((n, base) for n, base in names.items() if base in _MUTABLE or {n, base} & _IMMUTABLE.keys())
    if name in _IMMUTABLE or (base is PurePath and not kind.__dictoffset__):  # a path's slots are caches
        return Reader(_IMMUTABLE.get(name) or _IMMUTABLE[base])
    members = [each for part in kind.__mro__ for each in vars(part).values()]
    slots = [each for each in members if isinstance(each, types.MemberDescriptorType)]
    if base in _MUTABLE:  # its special members are C's own
        slots = [slot for slot in slots if slot.__objclass__ is not base or slot.__name__[-2:] != "__"]
    if _hides_state(kind, base):
        return Reader(opaque)
    has_dict = bool(kind.__dictoffset__) and kind not in (staticmethod, classmethod)
    is_mutable = base in _MUTABLE or has_dict or any(slot.__objclass__ is not base for slot in slots)
    return Reader(_MUTABLE.get(base) or _IMMUTABLE[base], is_mutable, tuple(slots), has_dict)


def _hides_state(kind: type, base: type) -> bool:
    """Whether its instances are larger than a `class` statement would make them, so that C keeps something there."""
    added = [each for part in kind.__mro__ if part not in base.__mro__ for each in vars(part).values()]
    words = sum(isinstance(each, types.MemberDescriptorType) for each in added)
    words += kind.__weakrefoffset__ > 0 and not base.__weakrefoffset__
    words += kind.__dictoffset__ != base.__dictoffset__ and (kind.__dictoffset__ > 0 or kind.__itemsize__ > 0)
    return kind.__basicsize__ > base.__basicsize__ + words * _WORD


def fingerprint(value: object, seen: Seen | None = None) -> object:
    """Unlike `==`, it tells 1 from 1.0 and True, 0.0 from -0.0, and one object met twice from two that are equal."""
    if type(value) is tuple and PLAIN.issuperset(map(type, value)):  # a shape, and so on the path of every launch
        return (value,)
    if type(value) is float:
        return _bits(value)
    marks: list[object] = []
    pending, seen = [value], {} if seen is None else seen
    for each in pending:
        kind: Any = type(each)
        if kind in PLAIN:
            marks.append(each)
            continue
        reader = _BY_IDENTITY if kind is types.FunctionType and is_exported(each) else reader_of(kind)
        if reader.is_mutable:
            if (address := id(each)) in seen:
                marks += ..., seen[address]
                continue
            seen[address] = len(seen)
        try:
            mark, parts = reader.contents(each)
        except Exception:  # a tensor without memory, say
            mark, parts = object(), ()
        marks += kind, mark, len(parts)
        pending += parts
        if reader.has_dict or reader.slots:
            marks.append(len(attributes := reader.attributes(each)))
            for pair in attributes:
                pending += pair
    return tuple(marks)


def is_fixed(value: object) -> bool:
    """Whether the same object is sure to have the same fingerprint."""
    fingerprint(value, seen := Seen())
    return not seen
