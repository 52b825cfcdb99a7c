"""`tilelang.autotuner`."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from corelane.compat.tilelang.targets import settings_for
from corelane.tile import jit
from corelane.tuning import autotune, set_autotune_inputs

__all__ = ["AutoTuner", "autotune", "set_autotune_inputs"]


class AutoTuner:
    """`@autotune` over `@jit`, spelled as a chain of calls."""

    def __init__(self, kernel: Callable[..., Any], configs: Any) -> None:
        self._kernel, self._configs = kernel, configs
        self._settings: dict[str, Any] = {}
        self._trial: dict[str, Any] = {}

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Any) -> AutoTuner:
        return cls(kernel, configs)

    def set_compile_args(self, **settings: Any) -> AutoTuner:
        self._settings = settings_for(settings)
        return self

    def set_profile_args(self, backend: object = None, **trial: Any) -> AutoTuner:
        self._trial = trial
        return self

    def run(self, warmup: float = 25, rep: float = 100, timeout: object = None, **hints: object) -> SimpleNamespace:
        tune = autotune(configs=self._configs, **{**self._trial, "warmup": warmup, "rep": rep})
        best = tune(jit(self._kernel, **self._settings))()
        return SimpleNamespace(kernel=best, config=best.config, latency=best.latency, ref_latency=best.ref_latency)
