"""Choosing a `@jit` function's block sizes by timing them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from corelane.dataflow.errors import ArgumentError, CompileError, Error
from corelane.dataflow.frontend.builder import caller_span
from corelane.dataflow.frontend.dependencies import fingerprint
from corelane.runtime.tensors import library_of
from corelane.tile.functions import EagerFunction, JITFunction
from corelane.tile.kernels import JITKernel
from corelane.tile.profiler import TensorSupplyType

Config = Mapping[str, Any]
_inputs: ContextVar[Sequence[Any] | None] = ContextVar("inputs", default=None)


@contextmanager
def set_autotune_inputs(*inputs: Any) -> Iterator[None]:
    """Tune on these arguments, for a kernel that random ones do not suit."""
    token = _inputs.set(inputs[0] if len(inputs) == 1 and isinstance(inputs[0], tuple | list) else inputs)
    try:
        yield
    finally:
        _inputs.reset(token)


@dataclass(frozen=True)
class Trial:
    """How each candidate is checked and timed."""

    warmup: float = 25
    rep: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    ref_prog: Callable[..., Any] | None = None
    supply_prog: Callable[..., Sequence[Any]] | None = None
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float = 0.01
    skip_check: bool = False
    manual_check_prog: Callable[[list[Any], list[Any]], object] | None = None

    def inputs(self, kernel: JITKernel, given: Mapping[str, Any]) -> Sequence[Any]:
        passed = kernel._executable.passed
        if self.supply_prog:
            return self.supply_prog([parameter.type for parameter in passed])
        values = _inputs.get()
        if values is None and all(parameter.name in given for parameter in passed):
            values = [given[parameter.name] for parameter in passed]
        if values is None:
            return kernel.get_profiler(self.supply_type)._get_inputs()
        # The kernel may write to its arguments, so it is tried on copies.
        return [copy.deepcopy(value.detach() if hasattr(value, "detach") else value) for value in values]

    def latency(self, kernel: JITKernel, inputs: Sequence[Any]) -> float:
        profiler = kernel.get_profiler(self.supply_type)
        if self.ref_prog and not self.skip_check:
            if self.manual_check_prog:
                profiler.manual_assert_close(self.ref_prog, inputs, manual_check_prog=self.manual_check_prog)
            else:
                profiler.assert_allclose(self.ref_prog, inputs, self.atol, self.rtol, self.max_mismatched_ratio)
        return float(profiler.do_bench(None, self.warmup, self.rep, input_tensors=inputs))


class Tuned:
    """A `@jit` function whose parameters, where the caller leaves them out, are the fastest of some candidates."""

    def __init__(
        self, function: JITFunction, configs: Sequence[Config] | Callable[..., Sequence[Config]], trial: Trial
    ):
        functools.update_wrapper(self, function.func)
        self._function, self._configs, self._trial = function, configs, trial
        self._best: dict[object, tuple[JITKernel, Config]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        kernel, chosen = self._tuned(args, kwargs)
        return self._function(*args, **kwargs, **chosen) if isinstance(self._function, EagerFunction) else kernel

    def compile(self, /, *args: Any, **kwargs: Any) -> JITKernel:
        return self._tuned(args, kwargs)[0]

    def _tuned(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[JITKernel, Config]:
        given = {**dict(zip(self._function.signature.parameters, args, strict=False)), **kwargs}
        key = tuple((name, lib.key(x) if (lib := library_of(x)) else fingerprint(x)) for name, x in given.items())
        if key not in self._best:
            configs = self._configs(*args, **kwargs) if callable(self._configs) else self._configs
            if not configs:
                raise ArgumentError("there are no configs to choose from", caller_span())
            choices = [
                {n: v for n, v in config.items() if n not in given and n != "pass_configs"} for config in configs
            ]
            make = functools.partial(self._function.compile, *args, **kwargs)
            passed = given if isinstance(self._function, EagerFunction) else {}
            self._best[key] = self._fastest(make, choices, passed) if any(choices) else (make(), {})
        return self._best[key]

    def _fastest(
        self, make: Callable[..., JITKernel], choices: Sequence[Config], given: Mapping[str, Any]
    ) -> tuple[JITKernel, Config]:
        timed: dict[str, tuple[float, JITKernel, Config]] = {}
        failures = []
        for choice in choices:
            try:
                kernel = make(**choice)
                if (text := kernel.prim_func.script()) not in timed:  # choices that differ only in hints are one
                    timed[text] = self._trial.latency(kernel, self._trial.inputs(kernel, given)), kernel, choice
            except (Error, AssertionError) as error:
                failures.append(f"{dict(choice)}: {type(error).__name__}: {error}")
        if not timed:
            raise CompileError(f"none of the {len(choices)} configs works\n" + "\n".join(failures[:3]), caller_span())
        latency, kernel, choice = min(timed.values(), key=lambda entry: entry[0])
        kernel.latency, kernel.config = latency, dict(choice)
        if (trial := self._trial).ref_prog:
            inputs = trial.inputs(kernel, given)
            kernel.ref_latency = kernel.get_profiler().do_bench(trial.ref_prog, trial.warmup, trial.rep, 0, 0, inputs)
        return kernel, choice


def autotune(
    *,
    configs: Sequence[Config] | Callable[..., Sequence[Config]],
    timeout: object = None,
    cache_input_tensors: object = None,
    do_not_specialize: object = None,
    early_stop: object = None,
    early_stop_factor: object = None,
    **trial: Any,
) -> Callable[[JITFunction], Tuned]:
    """Goes above `@jit`. The kernel that wins has `config`, `latency` and `ref_latency`. See `Trial` for the rest."""

    def decorate(function: JITFunction) -> Tuned:
        if not isinstance(function, JITFunction):
            raise CompileError("@autotune goes above @jit", caller_span())
        return Tuned(function, configs, Trial(**trial))

    return decorate
