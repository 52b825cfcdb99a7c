"""Hints for a call whose arguments do not fit, and for a member that is not there."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

from corelane.dataflow.errors import Error


def what_it_takes(error: TypeError, function: Callable[..., Any]) -> str:
    """A hint with the function's parameters, or nothing if its own code was entered."""
    own = inspect.unwrap(function.__init__ if isinstance(function, type) else function)  # type: ignore[misc]
    entered = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    if isinstance(error, Error) or not inspect.isfunction(own) or own.__code__ in entered:
        return ""
    parameters = inspect.signature(own).parameters.values()
    names = ("*" * (each.kind is each.VAR_POSITIONAL) + each.name for each in parameters)
    return f"Here it takes ({', '.join(name for name in names if name not in ('self', 'cls', '_cls'))})."


def what_it_has(error: Exception) -> str:
    """A hint with the member that is most like the one that was asked for, if any is."""
    if not isinstance(error, AttributeError) or not error.name:
        return ""
    members = [name for name in dir(error.obj) if not name.startswith("_")]
    return "".join(f"The nearest is `{name}`." for name in get_close_matches(error.name, members, 1))
