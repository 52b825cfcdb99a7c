"""What a program takes from Python: the helpers that can simply be called, and the arrays that serve as tables."""

from __future__ import annotations

import builtins
import dis
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeGuard
from weakref import WeakValueDictionary

from corelane.dataflow.frontend.engine.builder import is_library
from corelane.dataflow.ir.dtypes import DType

_MISSING = object()
_ATOMS = (bool, int, float, complex, str, bytes, type(None), range, DType)
_DEEPEST = 8  # how far references are followed, which also ends cycles
_tables: WeakValueDictionary[int, Any] = WeakValueDictionary()  # the arrays that programs have read, by their ids


@lru_cache(maxsize=1024)
def _names(code: CodeType, only_globals: bool = False) -> list[str]:
    """The global and attribute names in some code, and in the code nested in it."""
    own = [i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"] if only_globals else code.co_names
    inner = (name for part in code.co_consts if isinstance(part, CodeType) for name in _names(part, only_globals))
    return list(dict.fromkeys([*own, *inner]))


def _is_installed(module: str) -> bool:
    """Whether a module is somebody else's, whose state we take to be constant."""
    return is_library(module) or "site-packages" in (getattr(sys.modules.get(module), "__file__", None) or "")


def is_array(kind: type) -> bool:
    return hasattr(kind, "tolist") and hasattr(kind, "nbytes") and hasattr(kind, "dtype")


def is_table(array: object) -> bool:
    return id(array) in _tables


def note_subscript(container: Any) -> None:
    """A program takes constants from this. If it is an array, its elements count from now on, however many."""
    if is_array(type(container)) and type(container).__weakrefoffset__:  # which a NumPy scalar lacks
        _tables[id(container)] = container


def _cell_value(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _readers(function: FunctionType) -> Iterator[Callable[[], object]]:
    """A way to read each global and closure variable that the function names, and those of the user's modules."""
    names = _names(function.__code__)
    readers: list[Callable[[], object]] = [partial(_cell_value, cell) for cell in function.__closure__ or ()]
    readers += [
        partial(function.__globals__.get, name, _MISSING)
        for name in _names(function.__code__, True)
        if name in function.__globals__
    ]
    seen: set[int] = set()
    for read in readers:  # grows as modules and classes are found
        yield read
        holder = read()
        if id(holder) in seen:
            continue
        seen.add(id(holder))
        if isinstance(holder, ModuleType) and not _is_installed(holder.__name__):
            readers += [partial(vars(holder).get, name, _MISSING) for name in names if name in vars(holder)]
        elif not _is_installed((kind := holder if isinstance(holder, type) else type(holder)).__module__):
            readers += [partial(_class_value, kind, name) for name in names if hasattr(kind, name)]


def _class_value(kind: type, name: str) -> object:
    value = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _MISSING)
    return value.fget if isinstance(value, property) else getattr(value, "__func__", value)


def _parts(value: object) -> list[object] | None:
    """What a container or a user's object holds."""
    if isinstance(value, tuple | list | set | frozenset | deque):
        return list(value)
    if isinstance(value, dict):
        return [*value.keys(), *value.values()]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    kind = type(value)
    if isinstance(value, type) or (
        _is_installed(kind.__module__) and kind.__name__ not in ("SimpleNamespace", "Namespace")
    ):
        return None
    slots = [getattr(value, name, None) for name in getattr(kind, "__slots__", ())]
    defaults = [x for base in kind.__mro__[:-1] for x in vars(base).values() if isinstance(x, int | float | str)]
    return [*getattr(value, "__dict__", {}).items(), *slots, *defaults]


def _is_users(value: object) -> TypeGuard[FunctionType]:
    return isinstance(value, FunctionType) and not is_library(value.__globals__.get("__name__", ""))


def is_plain_python(value: object, depth: int = 0) -> bool:
    """Whether a value, and all that it can reach, has nothing to do with kernels."""
    if isinstance(value, _ATOMS) or value is _MISSING:
        return True
    if _is_users(value):
        prints = "print" in _names(value.__code__) and value.__globals__.get("print", print) is builtins.print
        variables = [read() for read in _readers(value)]
        if depth >= _DEEPEST or prints or any(isinstance(part, list | dict | set) for part in variables):
            return False
        reached = [value.__defaults__, value.__kwdefaults__, *variables]
        return all(part is value or is_plain_python(part, depth + 1) for part in reached)
    if isinstance(value, list) and depth > 1:
        return False  # it could be changed, which only the engine can watch for
    if (parts := _parts(value)) is not None:
        return depth < _DEEPEST and all(is_plain_python(part, depth + 1) for part in parts)
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or "builtins"
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or package == "numpy"
