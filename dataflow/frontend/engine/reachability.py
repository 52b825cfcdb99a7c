"""Reachability on Python's heap: the objects that a call could change, and snapshots that show whether it did."""

from __future__ import annotations

import gc
import logging
import os
import pickle
import sys
import types
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from operator import is_, setitem
from pathlib import PurePath
from threading import Lock, RLock
from typing import Any, cast
from weakref import ref

from corelane.dataflow.frontend.engine.builder import is_library
from corelane.dataflow.frontend.engine.values import Symbol

CONTAINERS = (list, dict, set, deque)
_ATOMS = (bool, int, float, complex, str, bytes, range, PurePath, types.NoneType, types.EllipsisType, types.CodeType)
_CONSTANT = (
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(Symbol, logging.Logger, type(Lock()), type(RLock()), ref),
)
_TRANSPARENT: tuple[type, ...] = (  # written in C, and with no state but the objects that they refer to
    *(tuple, frozenset, slice, partial, property, staticmethod, classmethod, types.SimpleNamespace, types.CellType),
    *(types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType, types.MappingProxyType, super),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
_NUMERICS = ("generic", "dtype", "ufunc", "_ArrayFunctionDispatcher", "cython_function_or_method", "PyCapsule")
MEMO = type(cache(len))  # what it remembers changes no result
_LARGE = 4096  # elements of a torch tensor, beyond which its own count of changes serves
_DETERMINISTIC = ("builtins", "math", "_operator", "itertools", "functools", "_functools", "collections", "numpy")
_GENERATORS = {"random": "_inst", "numpy.random.mtrand": "_rand", "torch": "default_generator"}


def is_builtin_type(kind: type) -> bool:
    return bool(kind.__flags__ & 1 << 8)  # Py_TPFLAGS_IMMUTABLETYPE, which no `class` statement sets


def is_constant(value: Any) -> bool:
    """Whether Python code cannot change it. The language's own objects look after themselves."""
    return _is_constant_type(cast(Any, type(value)))


@lru_cache(maxsize=1024)
def _is_constant_type(kind: type) -> bool:
    if kind is object or issubclass(kind, _CONSTANT) or (issubclass(kind, _ATOMS) and not _has_dict(kind)):
        return True
    if any(base.__name__ in _NUMERICS and is_builtin_type(base) for base in kind.__mro__):
        return True
    return kind.__module__.startswith("corelane.") and not issubclass(kind, Iterator)


@lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> frozenset[str]:
    inner = (_names(part) for part in code.co_consts if isinstance(part, types.CodeType))
    return frozenset(code.co_names).union(*inner, (part for part in code.co_consts if isinstance(part, str)))


def _is_users(value: object) -> bool:
    """Whether a function, class or module is no library's."""
    if isinstance(value, types.FunctionType):
        return not is_library(value.__globals__.get("__name__", ""))
    return not is_library(value.__name__ if isinstance(value, types.ModuleType) else value.__module__)


def _parts(value: Any) -> list[object]:
    """The objects that one refers to. Those of a class or a module are followed by name."""
    if isinstance(value, types.FunctionType):
        named = (value.__globals__.get(name) for name in _names(value.__code__))
        return [*named, *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, vars(value)]
    if isinstance(value, type | types.ModuleType):
        return [member for name, member in vars(value).items() if name != "__slotnames__"]  # which `copy` caches
    if isinstance(value, MEMO):
        return [value.__wrapped__]
    if type(value).__module__.startswith("corelane."):
        return []
    if type(value) is dict:
        return [*value, *value.values()]
    if _is_torch(value):
        return [value._base]
    if type(value).__name__ == "flatiter":
        return [value.base]
    if is_numpy(value):
        return [value.base, *(value.flat if value.dtype == object else ())]
    return [object.__getattribute__(value, "__dict__") if _has_dict(type(value)) else None, *gc.get_referents(value)]


def _has_dict(kind: type) -> bool:
    return any("__dict__" in vars(base) for base in kind.__mro__)


def _is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_numpy(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def reachable(roots: Iterable[object], attribute: str = "") -> list[Any]:
    """What can change, among some objects and all that they refer to. `attribute` is about to be read from one."""
    found: dict[int, Any] = {}
    pending, names, members = list(roots), {attribute}, list[tuple[str, object]]()
    if pending and isinstance(pending[0], type):
        names |= {"__new__", "__init__", "__post_init__"}
    while pending:
        value = pending.pop()
        is_namespace = isinstance(value, type | types.ModuleType)
        is_code = is_namespace or isinstance(value, types.FunctionType)
        if id(value) not in found and (_is_users(value) if is_code else not is_constant(value)):
            found[id(value)] = value
            if is_namespace:
                members += vars(value).items()
                pending += getattr(value, "__bases__", ())
            else:
                parts = _parts(value)
                pending += () if all(map(_is_constant_type, set(map(type, parts)))) else parts
            if isinstance(value, types.FunctionType):
                names |= _names(value.__code__)
        if not pending:
            pending = [member for name, member in members if name in names or _is_operator(name, member)]
            members = [(name, member) for name, member in members if not (name in names or _is_operator(name, member))]
    return list(found.values())


def _is_operator(name: str, member: object) -> bool:
    special = name.startswith("__") and name not in ("__init__", "__post_init__")
    return special and isinstance(member, types.FunctionType)


def random_generators(code: Iterable[object]) -> list[object]:
    """Those behind `random.random`, `np.random.rand` and `torch.rand`, if any of this code could draw from them."""
    modules = {getattr(each, "__module__", None) or "builtins" for each in code if callable(each)}
    if all(module in _DETERMINISTIC or module.startswith("corelane.") for module in modules):
        return []
    return [getattr(sys.modules[module], name) for module, name in _GENERATORS.items() if module in sys.modules]


def is_unrepeatable(function: object, args: Sequence[object]) -> bool:
    """Whether a call reads a clock or the system's entropy, as making a random generator without a seed does."""
    module = getattr(function, "__module__", None) or ""
    is_unseeded = (module == "random" or module.startswith("numpy.random")) and all(arg is None for arg in args)
    return is_unseeded or function is os.urandom or module in ("time", "secrets", "uuid")


def _hidden(value: Any) -> tuple[object, Callable[[], object] | None] | None:
    """The state that an object keeps in C, and a way to put that back. None if it will not tell."""
    if isinstance(value, CONTAINERS):
        items = list(value.items() if isinstance(value, dict) else value)
        return (), partial(_refill, value, items)
    if isinstance(value, (*_ATOMS, *_TRANSPARENT, type, types.ModuleType, types.FunctionType, MEMO)):
        return (), None
    if _is_torch(value):
        with suppress(Exception):  # some have no elements to read
            if value.is_inference() or (value.is_cpu and value.numel() <= _LARGE):
                return repr(value.tolist()), partial(value.copy_, value.clone())
        return value._version, None
    if is_numpy(value):
        return (value.shape, value.dtype, value.tobytes()), partial(value.__setitem__, ..., value.copy())
    if isinstance(value, bytearray | array | memoryview):
        return bytes(value), None if isinstance(value, memoryview) else partial(setitem, value, slice(None), value[:])
    if type(value).__module__ == "torch._C" and hasattr(value, "get_state"):
        return (state := value.get_state()).tolist(), partial(value.set_state, state)
    bases = (base for base in type(value).__mro__[:-1] if base.__module__ != "typing")
    if not any(is_builtin_type(base) or base.__module__ in ("_random", "torch._C") for base in bases):
        return (), None
    try:
        saved = pickle.dumps(value)
    except Exception:
        return None
    return saved, lambda: value.__setstate__(pickle.loads(saved).__reduce__()[2])


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in items:
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


class Snapshot:
    """One object's own state, without that of the objects that it refers to."""

    def __init__(self, value: Any) -> None:
        self.value, self._parts, hidden = value, _parts(value), _hidden(value)
        self.is_blind = hidden is None  # a change could go unseen
        self._state, self._restore = hidden or (None, None)

    def has_changed(self) -> bool:
        parts = _parts(self.value)
        return len(parts) != len(self._parts) or not all(map(is_, parts, self._parts)) or self._state_differs()

    def _state_differs(self) -> bool:
        return not isinstance(self.value, CONTAINERS) and self._state != (_hidden(self.value) or [None])[0]

    @staticmethod
    def restore(snapshots: Sequence[Snapshot]) -> bool:
        """Undo changes, and say whether that could be done. One object's state may include another's."""
        for each in snapshots:
            with suppress(Exception):
                if each._restore:
                    each._restore()
        return all(each._restore and not each._state_differs() for each in snapshots)
