"""`corelane.view`: a kernel's predicted or measured timing, and its picture."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from corelane.dataflow.checker.verdict import Verdict
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.inspection.checking import first_launch
from corelane.runtime.dispatch.dispatcher import Dispatcher

if TYPE_CHECKING:
    import networkx as nx

    from corelane.viewer.measured import Measurement
    from corelane.viewer.study import Study


class View:
    """What `view` returns. Print it for a summary; in Jupyter it shows as the page."""

    def __init__(self, study: Study, measured: Measurement | None = None) -> None:
        self._study, self._shown = study, measured.beside if measured else [study]
        self._timed = measured or study.prediction

    @property
    def verdict(self) -> Verdict:
        return self._study.verdict

    @property
    def cycles(self) -> float:
        """They are nanoseconds on a chip whose rates are known but whose clock is not."""
        self._refuse_faults()
        return self._timed.cycles

    @property
    def seconds(self) -> float | None:
        self._refuse_faults()
        return self._timed.seconds

    def _refuse_faults(self) -> None:
        if self.verdict.error is not None:
            raise self.verdict.error

    def graph(self) -> nx.MultiDiGraph[Any]:
        """Every core's programs, buffers, semaphores and pipes, and the tensors, joined by what passes between them."""
        from corelane.viewer import wiring

        return wiring.graph(self._study.scenes)

    def html(self) -> str:
        from corelane.viewer.page import page

        return page(self._shown)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `.html`, `.svg`, `.dot`, or `.json` for Perfetto."""
        from corelane.viewer import files, formats

        files.write_text(path, formats.writer_for(path)(self._shown))

    def __repr__(self) -> str:
        from corelane.viewer import summary

        return "\n".join(map(summary.text, self._shown))

    def _repr_html_(self) -> str:
        from html import escape

        frame = 'sandbox="allow-scripts" style="width: 100%; height: 720px; border: 0"'
        return f'<iframe {frame} srcdoc="{escape(self.html())}"></iframe>'


def view(kernel: Callable[..., object], /, *args: Any, **kwargs: Any) -> View:
    """Model `kernel(*args, **kwargs)` on its mesh, in any of the languages. No tensor is changed.

    With `measure=True` it also runs on its target, with time stamps. If the kernel has a parameter of that name, the
    keyword is the kernel's: give that with `functools.partial`, and this one is free again.
    """
    from corelane.viewer.study import Study

    measure = False if "measure" not in kwargs or _takes_measure(kernel) else kwargs.pop("measure")
    if not isinstance(measure, bool):
        raise ArgumentError(f"`measure` is True or False, not {measure!r}", caller_span())
    study = Study(launch := first_launch(kernel, *args, **kwargs))
    if not measure or study.verdict.error is not None:
        return View(study)
    from corelane.viewer.measured import Measurement

    return View(study, Measurement(study, launch))


def _takes_measure(kernel: Callable[..., object]) -> bool:
    call = partial(kernel)  # which sees through one that is partial already
    with suppress(TypeError, ValueError):
        signature = call.func.signature if isinstance(call.func, Dispatcher) else inspect.signature(call.func)
        return "measure" in signature.parameters and "measure" not in call.keywords
    return False
