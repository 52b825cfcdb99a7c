"""`corelane.check`: a kernel's verdict, without launching it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from corelane.dataflow.checker.verdict import Verdict
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.runtime.dispatch.dispatcher import Dispatcher
from corelane.runtime.driver.pipeline import Invocation
from corelane.runtime.driver.session import session


class _Intercepted(BaseException):
    """Ends the call at its first launch. No `except Exception` in between may stop it."""


def _intercept(launch: Invocation) -> NoReturn:
    raise _Intercepted(launch)


def first_launch(kernel: Callable[..., object], /, *args: Any, **kwargs: Any) -> Invocation:
    """What `kernel(*args, **kwargs)` would launch first. A callable that is no kernel runs until it gets there."""
    call = partial(kernel, *args, **kwargs)  # which sees through one that is partial already
    if isinstance(call.func, Dispatcher):
        return call.func.lower(*call.args, **call.keywords)
    try:
        with session(observers=[_intercept]):
            call()
    except _Intercepted as stop:
        launch: Invocation = stop.args[0]
        return launch
    raise ArgumentError(f"{getattr(kernel, '__name__', kernel)} launched no kernel", caller_span())


def check(kernel: Callable[..., object], /, *args: Any, **kwargs: Any) -> Verdict:
    """The full verdict for `kernel(*args, **kwargs)`, in any of the languages. Nothing runs and nothing is written."""
    launch = first_launch(kernel, *args, **kwargs)
    return launch.compiled.with_warnings(launch.compiled.checker.check_fully(launch))
