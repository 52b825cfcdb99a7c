"""`corelane.view`: a kernel's predicted timing and its picture, without launching it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from corelane.dataflow.checker.verdict import Verdict
from corelane.inspection.checking import first_launch

if TYPE_CHECKING:
    import networkx as nx

    from corelane.viewer.study import Study


class View:
    """What `view` returns. Print it for a summary; in Jupyter it shows as the page. Every time in it is predicted."""

    def __init__(self, study: Study) -> None:
        self._study = study

    @property
    def verdict(self) -> Verdict:
        return self._study.verdict

    @property
    def cycles(self) -> float:
        """They are nanoseconds on a chip whose rates are known but whose clock is not."""
        self._refuse_faults()
        return self._study.prediction.cycles

    @property
    def seconds(self) -> float | None:
        self._refuse_faults()
        return self._study.prediction.seconds

    def _refuse_faults(self) -> None:
        if self.verdict.error is not None:
            raise self.verdict.error

    def graph(self) -> nx.MultiDiGraph[Any]:
        """Every core's programs, buffers, semaphores and pipes, and the tensors, joined by what passes between them."""
        from corelane.viewer import wiring

        return wiring.graph(self._study.scenes)

    def html(self) -> str:
        from corelane.viewer.page import page

        return page([self._study])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `.html`, `.svg`, `.dot`, or `.json` for Perfetto."""
        from corelane.viewer import files, formats

        files.write_text(path, formats.writer_for(path)([self._study]))

    def __repr__(self) -> str:
        from corelane.viewer import summary

        return summary.text(self._study)

    def _repr_html_(self) -> str:
        from html import escape

        frame = 'sandbox="allow-scripts" style="width: 100%; height: 900px; border: 0"'
        return f'<iframe {frame} srcdoc="{escape(self.html())}"></iframe>'


def view(kernel: Callable[..., object], /, *args: Any, **kwargs: Any) -> View:
    """Model `kernel(*args, **kwargs)` on its mesh, in any of the languages. Nothing runs and nothing is written."""
    from corelane.viewer.study import Study

    return View(Study(first_launch(kernel, *args, **kwargs)))
