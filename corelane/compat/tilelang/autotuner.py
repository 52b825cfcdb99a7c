"""`tilelang.autotuner`: our autotuner, with the keywords that only TileLang's has."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields
from types import SimpleNamespace
from typing import Any

from corelane.compat import gaps
from corelane.compat.tilelang.kernels import KernelParam
from corelane.compat.tilelang.targets import settings_for
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.tile import TensorSupplyType, jit
from corelane.tuning.decorator import Tuned
from corelane.tuning.search import Config, Rules

__all__ = ["AutoTuner", "autotune", "set_autotune_inputs"]

_IGNORED = ("timeout", "cache_input_tensors", "early_stop", "early_stop_factor")  # they only shorten its search
_inputs: ContextVar[Sequence[Any] | None] = ContextVar("inputs", default=None)


@contextmanager
def set_autotune_inputs(*inputs: Any) -> Iterator[None]:
    """Tune on these arguments, where random ones do not suit the kernel."""
    token = _inputs.set(inputs[0] if len(inputs) == 1 and isinstance(inputs[0], tuple | list) else inputs)
    try:
        yield
    finally:
        _inputs.reset(token)


@dataclass(eq=False, repr=False, kw_only=True)
class _Tuned(Tuned):
    supply_type: TensorSupplyType
    supply_prog: Callable[..., Sequence[Any]] | None
    do_not_specialize: Sequence[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._unspecialised.update(self.do_not_specialize)

    def _candidates(self, configs: Sequence[Config], given: Config) -> list[Config]:
        return super()._candidates([{n: v for n, v in c.items() if n != "pass_configs"} for c in configs], given)

    def _tile_inputs(self, kernel: Any, given: Config) -> Sequence[Any]:
        if self.supply_prog:
            return self.supply_prog(list(map(KernelParam.of, kernel.executable.passed)))
        chosen = _inputs.get()
        return super()._tile_inputs(kernel, given) if chosen is None else chosen

    def _made_up_inputs(self, kernel: Any) -> Sequence[Any]:
        return list(kernel.get_profiler(self.supply_type)._get_inputs())


def autotune(
    *,
    configs: Any,
    supply_type: TensorSupplyType = TensorSupplyType.Auto,
    supply_prog: Callable[..., Sequence[Any]] | None = None,
    do_not_specialize: Sequence[str] | None = None,
    **rules: Any,
) -> Callable[[Any], Tuned]:
    chosen = {name: value for name, value in rules.items() if name not in _IGNORED}
    if unknown := sorted(chosen.keys() - {field.name for field in fields(Rules)}):
        raise ArgumentError(f"autotune has no keyword `{unknown[0]}`", caller_span())
    supply: dict[str, Any] = {"supply_type": supply_type, "supply_prog": supply_prog}
    return lambda function: _Tuned(
        function, configs, Rules(**chosen), **supply, do_not_specialize=do_not_specialize or ()
    )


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


gaps.check_calls(globals())
__getattr__ = gaps.absent(__name__)
