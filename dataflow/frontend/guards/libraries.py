"""Purity of other people's code, which is not read: which of its functions depend on their arguments alone."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

_STANDARD = sysconfig.get_path("stdlib")
_PURE = {
    *("abc", "array", "ast", "base64", "binascii", "bisect", "builtins", "cmath", "collections", "contextlib", "copy"),
    *("dataclasses", "decimal", "enum", "fractions", "functools", "hashlib", "heapq", "inspect", "itertools", "json"),
    *("logging", "math", "numbers", "operator", "pprint", "re", "statistics", "string", "struct", "textwrap", "types"),
    *("typing", "unicodedata", "warnings", "weakref", "zlib"),
}
"""Of the standard library. Anything else in it may ask the clock, a file or the system."""
_PURE_NAMES = (
    *("argparse.Namespace", "os._Environ", "os.getenv", "datetime.timedelta"),
    *(f"{os.path.__name__}.{name}" for name in ("basename", "dirname", "join", "splitext")),
)
_GETTERS = re.compile(r"(posix|nt)\.cpu_count|torch\.(get_(default_dtype|num_threads)|is_grad_enabled)")
_IMPURE_NAMES = re.compile(
    r"builtins\.(__import__|breakpoint|eval|exec|globals|id|input)|inspect\.(currentframe|stack|getmodule)"
    r"|corelane\..*\.rand.*"
)
_STATEFUL = re.compile(
    r"(^|[._])(rand(n|int|perm|om)?|seed|rng|bernoulli|multinomial|normal|poisson|dropout|distribut(ed|ions)|read|open"
    r"|load(txt)?|genfromtxt|(from)?file|memmap|now|datetime64|current|enabled|get(?!_device_(pro|cap|name)))($|[._])"
)
"""An installed package is taken to be constant, but for the functions whose names say that they draw or look."""
_REFLECTING = ("getattr", "vars", "dir", "attrgetter", "methodcaller")


class Reflection(IntEnum):
    """Which attributes of an object some code may read without naming them."""

    NONE = 0
    FIELDS = 1  # data, properties and constructors
    METHODS = 2
    MACHINERY = 3  # what Python keeps for itself, which counts only by name


def package_of(module: str) -> str:
    return module.partition(".")[0]


def is_standard(module: str) -> bool:
    file = _file(module)
    return package_of(module) in sys.stdlib_module_names and (not file or file.startswith(_STANDARD))


def is_installed(module: str) -> bool:
    """Whether a module is Python's, Corelane's or another installed package's."""
    if package_of(module) in ("corelane", "numpy", "torch", "ml_dtypes") or is_standard(module):
        return True
    return module != "__main__" and ("site-packages" in _file(module) or "dist-packages" in _file(module))


def _file(module: str) -> str:
    namespace: Mapping[str, Any] = getattr(sys.modules.get(module), "__dict__", {})
    return namespace.get("__file__") or ""


def is_exported(value: Any) -> bool:
    """Whether it is an installed package's own, and so holds nothing that the user gave it."""
    module = getattr(value, "__module__", None)
    if not isinstance(module, str) or not is_installed(module):
        return False
    found: object = sys.modules.get(module)
    for name in getattr(value, "__qualname__", getattr(value, "__name__", "")).split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return getattr(found, "__func__", found) is value


def is_pure(module: str, name: str) -> bool:
    """Whether an installed function or class gives the same for the same arguments."""
    full = f"{module}.{name}"
    if _IMPURE_NAMES.fullmatch(full):
        return False
    if is_standard(module):
        return package_of(module).lstrip("_") in _PURE or full in _PURE_NAMES
    is_layer = module.startswith("torch.nn.modules.")  # guards see from torch's generator whether one drew
    return package_of(module) == "corelane" or is_layer or not _STATEFUL.search(full)


def is_getter(module: str, name: str) -> bool:
    """Whether a function takes nothing and gives a setting, so that a guard can call it too."""
    return bool(_GETTERS.fullmatch(f"{module}.{name}"))


def reflection_of(module: str, name: str) -> Reflection:
    """What an installed function may read of its arguments. Another package's could call any method."""
    package = package_of(module)
    if package in ("corelane", "numpy", "torch"):
        return Reflection.NONE
    if name in _REFLECTING or package == "inspect" or not is_standard(module):
        return Reflection.METHODS
    return Reflection.FIELDS if package in ("copy", "dataclasses", "string") else Reflection.NONE
