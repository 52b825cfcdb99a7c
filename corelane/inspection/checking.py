"""`corelane.check`: a kernel's verdict, without launching it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from corelane.dataflow.checker.verdict import Verdict
from corelane.dataflow.errors import ArgumentError
from corelane.runtime.driver import pipeline
from corelane.runtime.driver.verdicts import LaunchChecker


class _Intercepted(BaseException):
    """Ends the call at its first launch. No `except Exception` in between may stop it."""

    def __init__(self, launch: pipeline.Invocation) -> None:
        self.launch = launch


def first_launch(kernel: Callable[..., object], /, *args: Any, **kwargs: Any) -> pipeline.Invocation:
    """What `kernel(*args, **kwargs)` is about to launch. It does not get to."""
    caller = threading.get_ident()

    def intercept(launch: pipeline.Invocation) -> None:
        if threading.get_ident() == caller:
            raise _Intercepted(launch)

    pipeline.observers.insert(0, intercept)
    try:
        kernel(*args, **kwargs)
    except _Intercepted as stop:
        return stop.launch
    else:
        raise ArgumentError(f"{getattr(kernel, '__name__', kernel)} launched no kernel")
    finally:
        pipeline.observers.remove(intercept)


def check(kernel: Callable[..., object], /, *args: Any, **kwargs: Any) -> Verdict:
    """The full verdict for `kernel(*args, **kwargs)`, in any of the languages. Nothing runs and nothing is written."""
    launch = first_launch(kernel, *args, **kwargs)
    guard = LaunchChecker(launch.compiled.kernel, lambda: launch.compiled.text)
    return guard.check_fully(launch.addresses, launch.scalars, launch.tensors, launch.aliased)
