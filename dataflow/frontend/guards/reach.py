"""Reachability from a kernel's function and arguments: every variable that a trace could read, found before it runs.

The walk reads code and runs none. It goes on through what it understands, and anything else is a doubt. Attributes are
followed by name: a method counts once some code that has been reached names it, or could compute its name.
"""

from __future__ import annotations

import builtins
import inspect
import logging
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property, lru_cache, partial
from importlib.util import resolve_name
from operator import attrgetter
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

from corelane.dataflow.errors import Span
from corelane.dataflow.frontend.engine.dependencies import is_array
from corelane.dataflow.frontend.guards import libraries
from corelane.dataflow.frontend.guards.fingerprints import MISSING, PLAIN, cell_value, is_fixed, opaque, reader_of
from corelane.dataflow.frontend.guards.libraries import Reflection
from corelane.dataflow.frontend.guards.uses import Use, uses_of

NONE, FIELDS, METHODS, MACHINERY = Reflection
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_PROTOCOLS = ("shape", "dtype", "keys", "item", "tolist", "_value_", "_missing_", "_annotation_scope")
"""Attributes that Python, NumPy or the front end read without being told their names."""
_REFLECTING = {
    "format": FIELDS,
    "format_map": FIELDS,
    "__match_args__": FIELDS,
    "__dict__": METHODS,
    "__getattribute__": METHODS,
}
_DOUBTED = frozenset(
    ["__globals__", "__subclasses__", "rvs", "normal_", "uniform_", "random_", "bernoulli_", "exponential_"]
)
_ON_DISK = frozenset(dir(Path)) - {*dir(PurePath), "replace"}  # which only writes, and is common on other objects
_COMPARING = ("__repr__", "__eq__", "__hash__", "__lt__", "__le__", "__gt__", "__ge__")
_PASSIVE_BASES = ("builtins", "abc", "typing", "types", "enum", "argparse")  # they call no method of a subclass's
NAMES = "(*{},)"  # reads the names in a class or a module, to which one may be added
_WRAPPERS: dict[type, tuple[str, ...]] = {
    **{property: ("fget", "fset"), cached_property: ("func",)},
    **{classmethod: ("__func__",), staticmethod: ("__func__",)},
}
_MEMO = type(lru_cache(len))


class Mention(NamedTuple):
    """Where the user's code gets a value, and what it calls it there."""

    name: str
    span: Span

    def dot(self, attribute: str) -> Mention:
        return Mention(f"{self.name}.{attribute}", self.span)


class Binding(NamedTuple):
    """A place that holds a value. `read` is Python that gets it, in which `{}` stands for the holder."""

    holder: object
    read: str
    value: object
    site: Mention


class Reach:
    def __init__(self, functions: Sequence[object], arguments: Mapping[str, object], span: Span) -> None:
        """The variables of `functions` are listed. Those in `arguments` are not, since a call's key covers them."""
        self.variables: dict[tuple[int, str], Binding] = {}
        self.memos: list[tuple[Any, Mention]] = []  # functions that remember their results
        self.doubt: Mention | None = None
        self.may_draw: Mention | None = None  # something of `torch.nn`, which draws weights and masks under many names
        self._names, self._reflection = set(_PROTOCOLS), NONE
        self._visited: dict[tuple[int, str], object] = {}
        self._ready: deque[Callable[[], object]] = deque()
        self._waiting: list[tuple[str, Reflection, Callable[[], object]]] = []
        modules = (each.__globals__.get("__name__", "") for each in functions if isinstance(each, FunctionType))
        self._homes = set(map(libraries.package_of, modules)) - {"corelane"}  # these are read even if installed
        for function in functions:
            site = Mention(getattr(function, "__name__", "a setting"), span)
            if isinstance(function, FunctionType):
                self._function(function, site, watched=True)
            else:
                self._follow(self._watch((function,), "{}[0]", function, site), site, watched=True)
        for name, value in arguments.items():
            self._follow(value, Mention(name, span))
        while not self.doubt and (self._ready or self._release()):
            self._ready.popleft()()

    def _release(self) -> bool:
        """Go on with the attributes that have been named since they were met."""
        waiting, self._waiting = self._waiting, []
        for name, reflection, step in waiting:
            if name in self._names or reflection <= self._reflection:
                self._ready.append(step)
            else:
                self._waiting.append((name, reflection, step))
        return bool(self._ready)

    def _when_named(self, name: str, step: Callable[[], object], reflection: Reflection) -> None:
        self._waiting.append((name, reflection, step))

    def _reflect(self, reflection: Reflection) -> None:
        self._reflection = max(self._reflection, reflection)

    def _is_new(self, value: object, role: str) -> bool:
        is_new = (id(value), role) not in self._visited
        self._visited[id(value), role] = value
        return is_new

    def _is_installed(self, module: str) -> bool:
        return libraries.package_of(module) not in self._homes and libraries.is_installed(module)

    def _doubt(self, site: Mention) -> None:
        self.doubt = self.doubt or site

    def _doubt_if_named(self, names: Iterable[str], site: Mention) -> None:
        for name in names:
            self._when_named(name, partial(self._doubt, site), MACHINERY)

    def _watch(self, holder: object, read: str, value: object, site: Mention) -> Any:
        self.variables.setdefault((id(holder), read), Binding(holder, read, value, site))
        return value

    def _entry(self, table: Mapping[str, Any], name: str, site: Mention) -> Any:
        if name in table:
            return self._watch(table, f"{{}}[{name!r}]", table[name], site)
        self._watch(table, f"({name!r} in {{}})", False, site)
        return MISSING

    def _member(self, table: Mapping[str, Any], name: str, site: Mention) -> None:
        self._follow(self._entry(table, name, site), site, watched=True)

    def _follow(self, value: object, site: Mention, watched: bool = False) -> None:
        """A function is `watched` if a variable holds it directly. Else its holder's fingerprint covers its cells."""
        if type(value) not in PLAIN and self._is_new(value, "watched" if watched else "held"):
            self._ready.append(partial(self._visit, value, site, watched))

    def _visit(self, value: Any, site: Mention, watched: bool) -> None:
        kind: type = type(value)
        if issubclass(kind, ModuleType):
            self._module(value, site)
        elif issubclass(kind, type):
            self._class(value, site, is_called=True)
        elif kind is FunctionType and not self._is_installed(value.__globals__.get("__name__", "")):
            self._function(value, site, watched)
            if watched:
                self._watch(vars(value), "len({})", len(vars(value)), site)
                for name in ("__name__", "__doc__", "__annotations__"):
                    self._when_named(
                        name, partial(self._watch, value, f"{{}}.{name}", getattr(value, name), site), MACHINERY
                    )
        elif not (callable(value) and self._installed_function(value, site)):
            self._object(value, site)

    def _installed_function(self, value: Any, site: Mention) -> bool:
        """Judge it by its name, if it has one in an installed package. What wraps the user's code has none."""
        is_builtin = type(value) is BuiltinFunctionType and isinstance(value.__self__, ModuleType | None)
        if not is_builtin and (not libraries.is_exported(value) or not self._is_installed(value.__module__)):
            return False
        module = value.__module__ or ""
        self._note_torch(module, site)
        if libraries.is_getter(module, value.__name__):
            self._watch(value, "{}()", value(), site)
        elif not libraries.is_installed(module) or not libraries.is_pure(module, value.__name__):
            self._doubt(site)
        self._reflect(libraries.reflection_of(module, value.__name__))
        if value is os.getenv:
            self._member(vars(os), "environ", Mention("os.environ", site.span))
        return True

    def _note_torch(self, module: str, site: Mention) -> None:
        """What torch makes depends on its default type, and perhaps on its generator."""
        if libraries.package_of(module) == "torch":
            default = sys.modules["torch"].get_default_dtype
            self._watch(default, "{}()", default(), Mention("torch.get_default_dtype", site.span))
        if module.startswith("torch.nn."):
            self.may_draw = self.may_draw or site

    def _function(self, function: FunctionType, site: Mention, watched: bool) -> None:
        code, scope, uses = function.__code__, function.__globals__, uses_of(function)
        self._names |= uses.attributes
        for name in _REFLECTING.keys() & uses.attributes:
            self._reflect(_REFLECTING[name])
        if "type" in uses.variables or "__class__" in uses.attributes:
            self._names.update(_CONSTRUCTORS)
        for name in _DOUBTED & uses.attributes:
            self._doubt(Mention(name, Span(code.co_filename, code.co_firstlineno)))
        parts: dict[str, object] = {"__code__": code, "__defaults__": function.__defaults__}
        parts |= {f"__kwdefaults__[{name!r}]": value for name, value in (function.__kwdefaults__ or {}).items()}
        for part, value in parts.items():
            self._follow(self._watch(function, f"{{}}.{part}", value, site) if watched else value, site)
        for name in vars(function):
            self._when_named(name, partial(self._member, vars(function), name, site.dot(name)), _needed(name))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, each in uses.variables.items():
            for use in each if name != "__class__" else ():  # the cell behind `super()`
                here = Mention(name, Span(code.co_filename, use.line) if code.co_filename != "<string>" else site.span)
                held = cell_value(cells[name]) if name in cells else scope.get(name)
                if use.only_writes and _takes_quietly(held, use):
                    continue
                self._names.update(use.path)
                fields, value = ((), held) if use.only_writes else _fields(held, use.path)
                is_watched = watched or name not in cells
                if fields:  # nothing else in the object counts
                    holder, read = (cells[name], "{}.cell_contents") if name in cells else (scope, f"{{}}[{name!r}]")
                    here = here.dot(".".join(fields))
                    if is_watched:
                        self._watch(holder, ".".join([read, *fields]), value, here)
                elif is_watched:
                    value = self._cell(cells[name], here) if name in cells else self._global(scope, name, here)
                self._use(value, use._replace(path=use.path[len(fields) :]), here, is_watched)
        for name, use in uses.imports:
            here = Mention(name, Span(code.co_filename, use.line))
            try:
                self._use(self._entry(sys.modules, resolve_name(name, scope.get("__package__")), here), use, here)
            except ImportError:
                self._doubt(here)

    def _cell(self, cell: CellType, site: Mention) -> object:
        if (value := cell_value(cell)) is MISSING:
            return self._watch(partial(cell_value, cell), "{}()", value, site)
        return self._watch(cell, "{}.cell_contents", value, site)

    def _global(self, scope: Mapping[str, Any], name: str, site: Mention) -> object:
        if (value := self._entry(scope, name, site)) is not MISSING:
            return value
        return self._builtin(name, site)

    def _builtin(self, name: str, site: Mention) -> object:
        value = vars(builtins).get(name)
        is_pythons = isinstance(value, type | BuiltinFunctionType) and value.__name__ == name
        return value if is_pythons else self._entry(vars(builtins), name, site)

    def _use(self, value: Any, use: Use, site: Mention, watched: bool = True) -> None:
        """Follow a path through modules, of which nothing else then counts."""
        for n, name in enumerate(use.path):
            if type(value) is not ModuleType and not (isinstance(value, ModuleType) and self._is_constant(value)):
                break
            if value is builtins:
                member = self._builtin(name, site)
            elif self._is_constant(value):
                if not isinstance(member := getattr(value, name, None), ModuleType):
                    if not callable(member) and (name not in vars(value) or not is_fixed(member)):
                        self._setting(value, ".".join(use.path[n:]), site)
                    return self._constant(member, site.dot(name))
            elif (member := self._entry(vars(value), name, site.dot(name))) is MISSING:
                break
            value, site, watched = member, site.dot(name), True
        self._follow(value, site, watched)

    def _setting(self, holder: object, path: str, site: Mention) -> None:
        """Watch a switch that an installed package keeps behind a property, such as `torch.backends.cudnn.enabled`."""
        with suppress(Exception):
            if type(value := attrgetter(path)(holder)) in (bool, int, float, str):
                self._watch(holder, f"{{}}.{path}", value, site.dot(path))

    def _is_constant(self, module: ModuleType) -> bool:
        """Whether its variables need no guards. Those of `sys` and `os`, such as `argv` and `environ`, do."""
        name = module.__name__
        return self._is_installed(name) and (not libraries.is_standard(name) or libraries.is_pure(name, ""))

    def _constant(self, member: object, site: Mention) -> None:
        if callable(member) or isinstance(member, ModuleType):
            self._follow(member, site)

    def _module(self, module: ModuleType, site: Mention) -> None:
        """One that is passed around, so that any name may be asked of it."""
        members = vars(module)
        if self._is_constant(module):
            for name, member in list(members.items()):
                self._when_named(name, partial(self._constant, member, site.dot(name)), MACHINERY)
            return
        self._watch(members, NAMES, tuple(members), site)
        self._class(type(module), site)
        for name in list(members):
            step = partial(self._member, members, name, site.dot(name))
            self._when_named(name, step, NONE if name == "__getattr__" else _needed(name))

    def _class(self, kind: type, site: Mention, is_called: bool = False) -> None:
        if not self._is_new(kind, "called" if is_called else "class"):
            return
        if self._is_installed(kind.__module__) and not libraries.is_pure(kind.__module__, kind.__name__):
            if is_called or not issubclass(kind, tuple):  # such as `sys.float_info`
                self._doubt(site)
        for base in kind.__mro__:
            if base.__module__.startswith("torch.nn."):
                self._note_torch(base.__module__, site)
        if kind.__module__ == "operator":
            self._reflect(libraries.reflection_of("operator", kind.__name__))
        if type(kind) is not type:
            self._class(type(kind), site)
        for base in (base for base in kind.__mro__ if not self._is_installed(base.__module__)):
            members, is_driven = vars(base), self._is_driven(kind)
            if self._is_new(base, "base"):
                self._watch(members, NAMES, tuple(members), site)
                self._watch(base, "{}.__bases__", base.__bases__, site)
            for name, member in members.items():
                step = partial(self._class_member, base, members, name, site.dot(name))
                if type(member) in _WRAPPERS or callable(member):
                    is_implicit = is_called if name in _CONSTRUCTORS else _is_special(name) or is_driven
                    if not _is_generated(base, name, member):
                        is_field = name in _CONSTRUCTORS or type(member) in (property, cached_property)
                        self._when_named(name, step, NONE if is_implicit else FIELDS if is_field else METHODS)
                elif issubclass(base, Enum) and name in base.__members__:
                    self._follow(base.__members__[name], site.dot(name))
                elif not inspect.ismemberdescriptor(member) and type(member).__name__ != "_tuplegetter":
                    is_machinery = _is_special(name) or (name[0] == "_" and self._has_machinery(base))
                    if not is_machinery:  # Python or a library may read it, as in a format string
                        self._entry(members, name, site.dot(name))
                    self._when_named(name, step, MACHINERY if is_machinery else FIELDS)

    def _has_machinery(self, kind: type) -> bool:
        """Whether Python keeps private tables in the class, as for an enum, an abstract class or a named tuple."""
        return type(kind) is not type or issubclass(kind, tuple)

    def _is_driven(self, kind: type) -> bool:
        """Whether installed code among its bases may use any of its attributes."""
        modules = (base.__module__ for base in kind.__mro__ if self._is_installed(base.__module__))
        is_pythons = kind.__module__ == "builtins" or issubclass(kind, tuple(_WRAPPERS))
        return is_pythons or any(module not in _PASSIVE_BASES for module in modules)

    def _class_member(self, kind: type, members: Mapping[str, Any], name: str, site: Mention) -> None:
        if isinstance(member := members[name], classmethod):
            self._class(kind, site, is_called=True)
        for part in _WRAPPERS.get(type(member), ()):
            self._follow(self._watch(members, f"{{}}[{name!r}].{part}", getattr(member, part), site), site, True)
        if type(member) not in _WRAPPERS:
            self._member(members, name, site)

    def _object(self, value: Any, site: Mention) -> None:
        kind: type = type(value)
        reader = reader_of(kind)
        if reader.contents is opaque:
            if value is not sys.stdout and value is not sys.stderr:
                self._doubt(site)
            return
        if isinstance(value, PurePath) and self._is_installed(kind.__module__):
            return self._doubt_if_named(_ON_DISK, site)
        self._class(kind, site)
        if hasattr(kind, "grad") and is_array(kind):  # which its fingerprint leaves out
            self._doubt_if_named(["grad"], site)
        if isinstance(value, Enum):
            self._watch(vars(value), "len({})", len(vars(value)), site)
            for name in (name for name in vars(value) if name == "_value_" or name[0] != "_" or name[-1] != "_"):
                self._member(vars(value), name, site.dot(name))
        elif callable(value) and not reader.is_mutable and "__wrapped__" in getattr(value, "__dict__", ()):
            self._member(vars(value), "__wrapped__", site)  # a kernel, or a memo
            if kind is _MEMO:
                self.memos.append((value, site))
                for name in vars(value).keys() - {"cache_parameters"}:
                    self._when_named(name, partial(self._member, vars(value), name, site.dot(name)), MACHINERY)
        elif isinstance(value, logging.Logger):
            for name in ("level", "isEnabledFor", "getEffectiveLevel"):
                read = partial(self._watch, value, "{}.getEffectiveLevel()", value.getEffectiveLevel(), site)
                self._when_named(name, read, MACHINERY)
        elif kind.__name__ == "ufunc" and "vectorized" in value.__name__:
            self._doubt(site)
        try:
            parts: Iterable[object] = reader.contents(value)[1]
        except Exception:
            return self._doubt(site)
        for part in parts:
            self._follow(part, site)
        for name, part in reader.attributes(value):
            if self._is_driven(kind):
                self._follow(part, site)
            else:
                self._when_named(name, partial(self._follow, part, site.dot(name)), FIELDS)
                self._ready.append(partial(self._compared, part, site.dot(name)))

    def _compared(self, value: object, site: Mention) -> None:
        """An attribute that nothing names. A dataclass's `==` or `repr` may still run the user's code in it."""
        kind: Any = type(value)
        if kind in PLAIN or not self._is_new(value, "compared"):
            return
        own = (base for base in kind.__mro__ if not self._is_installed(base.__module__))
        if any(vars(b).get(name) and not _is_generated(b, name, vars(b)[name]) for b in own for name in _COMPARING):
            return self._follow(value, site)
        with suppress(Exception):
            reader = reader_of(kind)
            parts = [*reader.contents(value)[1], *(part for _, part in reader.attributes(value))]
            self._ready += (partial(self._compared, part, site) for part in parts)


def _fields(value: object, path: Sequence[str]) -> tuple[Sequence[str], object]:
    """The start of a path that only reads the fields of mutable objects, and the value that it leads to."""
    for n, name in enumerate(path):
        kind: Any = type(value)
        reader, member = reader_of(kind), inspect.getattr_static(kind, name, None)
        fields = dict(reader.attributes(value)) if reader.is_mutable else {}
        is_computed = hasattr(type(member), "__get__") and not inspect.ismemberdescriptor(member)
        if name not in fields or is_computed or isinstance(kind.__getattribute__, FunctionType):
            return path[:n], value
        value = fields[name]
    return path, value


def _takes_quietly(value: object, use: Use) -> bool:
    """Whether writing to it runs no code that is written in Python."""
    hooks = (*use.path, "__setattr__", "__setitem__", "__iadd__")
    found = (inspect.getattr_static(type(value), name, None) for name in hooks)
    return all(type(hook).__module__ == "builtins" and not isinstance(hook, FunctionType | property) for hook in found)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _needed(name: str) -> Reflection:
    return MACHINERY if _is_special(name) else FIELDS


def _is_generated(kind: type, name: str, member: Any) -> bool:
    """Whether Python wrote this special method, from the fields alone. A dataclass's `__init__` calls factories."""
    function = inspect.unwrap(member)
    if not _is_special(name) or name == "__init__" or not isinstance(function, FunctionType):
        return False
    is_standard = libraries.is_standard(function.__globals__.get("__name__", ""))
    return is_standard or (is_dataclass(kind) and function.__code__.co_filename == "<string>")
