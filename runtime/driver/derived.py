"""A tile program's way into the pipeline."""

from __future__ import annotations

from functools import partial
from typing import Any

from corelane.dataflow.errors import warn
from corelane.dataflow.frontend.tile.program import PrimFunc
from corelane.dataflow.frontend.tile.serial import serial_kernel
from corelane.polyhedral.mapping.choices import as_mapping
from corelane.runtime.driver import distributed_memory
from corelane.runtime.driver.derivations import derive
from corelane.runtime.driver.fitting import fitted
from corelane.runtime.driver.pipeline import Compiled
from corelane.runtime.driver.session import Settings
from corelane.runtime.driver.verdicts import QUICK, LaunchChecker


class Derived(Compiled):
    """A tile kernel's dataflow program. Tensors that share memory get another, which reads them in order."""

    def __init__(
        self, program: PrimFunc, chosen: Settings, device: str, mapping: Any, aliased: frozenset[str] = frozenset()
    ) -> None:
        self.program, settings = program, chosen.resolved(device)
        self.constants = program.constants
        self._variant = partial(Derived, program, chosen, device, mapping)
        self._variants: dict[frozenset[str], Derived] = {aliased: self} if aliased else {}
        mesh = settings.mesh_for(None)
        if distributed_memory.is_private(program, mesh, mapping):
            kernel, mesh, sources = distributed_memory.derive(program, settings, mapping, aliased)
            super().__init__(kernel, settings, mesh, sources)
            return
        if mapping == "serial":
            super().__init__(serial_kernel(program.kernel), settings, mesh)
            return
        derivation = fitted(partial(derive, program.kernel, aliased=aliased), mesh, as_mapping(mapping), settings)
        for warning in () if aliased else derivation.warnings:
            warn(warning, program.kernel.span)
        super().__init__(derivation.kernel, settings, derivation.mesh, derivation.sources)
        if settings.check is True and chosen.check is None:
            self.guard = LaunchChecker(self.kernel, lambda: self.text, policy=QUICK)

    def for_aliased(self, aliased: frozenset[str]) -> Compiled:
        if aliased and aliased not in self._variants:
            self._variants[aliased] = self._variant(aliased)
        return self._variants.get(aliased, self)
