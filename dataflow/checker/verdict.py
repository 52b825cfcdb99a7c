"""What the checker concludes about a kernel."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from corelane.dataflow.errors import Error


@dataclass(frozen=True)
class Verdict:
    """The outcome for one kernel, with the sizes, control scalars and aliasing that it was checked for.

    `status` is "proved", "faulty" (see `error`) or "not proved" (see `reason`). `overlapping` names the tensors that
    are flagged as such, whose accesses were not compared.
    """

    kernel: str
    status: Literal["proved", "faulty", "not proved"]
    reason: str = ""
    error: Error | None = None
    warnings: tuple[str, ...] = ()
    overlapping: tuple[str, ...] = ()
    events: int = 0  # that were stepped
    # The rest is internal.
    summarised: bool = field(default=False, repr=False)  # some loops were not stepped to their ends
    over_budget: bool = field(default=False, repr=False)  # not proved for want of events alone

    def __str__(self) -> str:
        if self.error is not None:
            return f"{self.kernel}: faulty\n{type(self.error).__name__}: {self.error}"
        if self.status == "not proved":
            return f"{self.kernel}: not proved: {self.reason}"
        how = "loops summarised" if self.summarised else f"{self.events:,} events"
        text = f"{self.kernel}: proved free of deadlocks and races ({how})"
        if self.overlapping:
            text += f", apart from the overlapping writes to {', '.join(f'`{name}`' for name in self.overlapping)}"
        return text
