"""What a program is told when it asks an adapter for something that is not there."""

from __future__ import annotations

import difflib
import dis
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, EnumType
from types import ModuleType
from typing import Any, NoReturn, TypeVar, cast

from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.engine.misfits import what_it_takes

F = TypeVar("F", bound=Callable[..., Any])


class Unavailable(CompileError, AttributeError):
    """The other package may have this name, and its adapter does not."""


class Unsupported(CompileError, TypeError):
    """The other package's function may take these arguments, and its adapter does not."""


def public_name(module: str) -> str:
    module = module.replace(".tilelang.tvm", ".tvm")
    return module.removeprefix(f"{__package__}.")


def at_callers_line(message: str, hint: str) -> str:
    return str(CompileError(message, caller_span(), hint))


def nearest(name: str, offered: Iterable[str], owner: str = "") -> str:
    """A sentence with the most similar of the names on offer, and the page that lists them."""
    package = owner.partition(".")[0]
    page = "ttlang" if package.startswith(("tt", "sim")) else "sunmmio" if "sun" in package else "tile"
    names = [each for each in offered if not each.startswith("_")]
    found = difflib.get_close_matches(name, names, 1, 0.6)
    return "".join(f"The nearest is `{owner}.{each}`. " for each in found) + f"docs/{page}.md lists what there is."


def absent(module: str, why: str = "", instead: Mapping[str, str] | None = None) -> Callable[[str], NoReturn]:
    """A `__getattr__` for one of the adapters' modules. `instead` has advice, by patterns of the other's names."""
    owner = public_name(module)

    def refuse(name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        members = vars(sys.modules[module])
        advice = next((text for pattern, text in (instead or {}).items() if re.search(pattern, name)), None)
        hint = advice or f"{why} {nearest(name, members.get('__all__', members), owner)}".lstrip()
        raise as_asked(Unavailable(f"Corelane's adapter has no `{owner}.{name}`", caller_span(), hint), owner)

    return refuse


def as_asked(error: CompileError, owner: str) -> Exception:
    """What a module's `__getattr__` raises. `from ... import` would drop an AttributeError's words."""
    asker = sys._getframe(2)
    is_import = dis.opname[asker.f_code.co_code[asker.f_lasti]] == "IMPORT_FROM"
    return ImportError(str(error), name=owner) if is_import else error


def no_member(owner: object, kind: str, name: str) -> NoReturn:
    """For a `__getattr__` of one of the adapters' classes."""
    if name.startswith("_"):
        raise AttributeError(name)
    raise Unavailable(f"Corelane's adapter has no `{kind}.{name}`", caller_span(), nearest(name, dir(owner), kind))


class _Choices(EnumType):
    def __getattr__(cls, name: str) -> Any:
        members = vars(cls).get("_member_map_", {})
        if name in members:
            return members[name]
        if name.startswith("_") or not members:
            raise AttributeError(name)
        message = f"Corelane's adapter has no `{cls.__name__}.{name}`"
        raise Unavailable(message, caller_span(), f"It has {', '.join(members)}.")


class Choice(Enum, metaclass=_Choices):
    """An enumeration that says what it has, when it is asked for something else."""


def module(name: str, why: str = "", /, **members: object) -> ModuleType:
    """Add a submodule, by its full name, that only gathers names."""
    parent, _, last = name.rpartition(".")
    made = sys.modules[name] = ModuleType(name)
    vars(made).update(members, __path__=[], __all__=list(members), __getattr__=absent(name, why))
    try:
        owner = importlib.import_module(parent)
    except ModuleNotFoundError:
        owner = module(parent, why)
    setattr(owner, last, made)
    return made


def also_named(**ours: str) -> Callable[[F], F]:
    """Let a function take its keywords as another version spells them."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **{ours.get(name, name): value for name, value in kwargs.items()})

        return cast(F, call)

    return decorate


def check_calls(scope: dict[str, Any], names: Iterable[str] = ()) -> None:
    """Make these of a module's functions, or all its public ones, say what they take if given something else."""
    for name in names or scope["__all__"]:
        member, public = scope[name], f"{public_name(scope['__name__'])}.{name}"
        if inspect.isfunction(member):
            scope[name] = _checked(member, public)
        elif (
            isinstance(member, type)
            and member.__module__.startswith(f"{__package__}.")
            and not issubclass(member, Enum)
        ):
            check_class(member, public)


def check_class(kind: Any, name: str) -> None:
    """Its constructor and methods say what they take, and a member that it lacks names the nearest."""
    if "__getattr__" in vars(kind):
        return  # it has another name too
    kind.__getattr__ = lambda self, member: no_member(self, name, member)
    for method, own in list(vars(kind).items()):
        if inspect.isfunction(own) and not method.startswith("_"):
            setattr(kind, method, _checked(own, f"{name}.{method}"))
    for method in ("__new__", "__init__"):
        if inspect.isfunction(own := getattr(kind, method)):
            setattr(kind, method, _checked(own, name))


def unknown_keyword(error: Exception) -> str:
    found = re.search(r"unexpected keyword argument '(\w+)'", str(error)) if isinstance(error, TypeError) else None
    return found[1] if found else ""


def _checked(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            if hint := what_it_takes(error, function):
                raise Unsupported(f"Corelane's adapter for `{name}`: {error}", caller_span(), hint) from None
            if (keyword := unknown_keyword(error)) in kwargs:  # which it passed on
                hint = f"Leave it out, or do its work in a call of its own. {nearest(keyword, (), name)}"
                raise Unsupported(
                    f"Corelane's adapter for `{name}` takes no `{keyword}`", caller_span(), hint
                ) from None
            raise

    return call


def lacks(kind: type, name: str, members: str, why: str) -> None:
    """Give a class these members of the other package's as errors. A `__getattr__` would slow its calls."""

    def refuse(member: str, owner: object) -> NoReturn:
        offered = set(dir(owner)) - set(members.split())
        hint = f"{why} {nearest(member, sorted(offered), name)}"
        raise Unavailable(f"Corelane's adapter has no `{name}.{member}`", caller_span(), hint)

    for member in members.split():
        setattr(kind, member, property(functools.partial(refuse, member)))
