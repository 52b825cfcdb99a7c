"""What a target offers if it can run a kernel with time stamps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from corelane.runtime.targets.registry import Executable, Job

if TYPE_CHECKING:
    from corelane.runtime.targets.recordings import Recording


class Call(NamedTuple):
    """What an executable takes."""

    addresses: Sequence[int]
    scalars: Sequence[int | float]
    tensors: Sequence[Any]


class Measurable(ABC):
    @abstractmethod
    def measure(self, job: Job, plain: Callable[[], Executable], call: Call) -> Recording:
        """It prints nothing, and leaves the tensors as they were. `plain` loads the code of an ordinary launch."""
