"""Telling a call whose arguments do not fit from one that fails inside."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable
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
