"""Timing a kernel, and comparing it with a reference on random inputs."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.tile.signature import Parameter
from corelane.dataflow.ir import walk
from corelane.kernels.explicit import results_of
from corelane.runtime.dispatch.sizes import sized_layout
from corelane.runtime.dispatch.tile import TileExecutable
from corelane.runtime.memory.allocation import torch_allocator
from corelane.tile.testing import torch_assert_close
from corelane.tuning.stopwatch import do_bench

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]


class TensorSupplyType(enum.Enum):
    """What a profiler fills inputs with. `Auto` and `Uniform` lie in [-1, 1]; integers are always small."""

    Integer, Uniform, Normal, Randn, Zero, One, Auto = range(1, 8)


class Profiler:
    """Runs a kernel on torch tensors that it makes up."""

    def __init__(self, func: Callable[..., Any], executable: TileExecutable, supply_type: TensorSupplyType) -> None:
        self.func, self._executable, self.supply_type = func, executable, supply_type

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)

    def _get_inputs(self, sizes: Mapping[str, int] | None = None) -> list[Any]:
        return [self._supply(parameter, sizes or {}) for parameter in self._executable.passed]

    def _supply(self, parameter: Parameter, sizes: Mapping[str, int]) -> Any:
        import torch

        kind = parameter.type
        needed = walk.find((kind.shape, kind.strides), ir.Var) if kind else []
        if kind is None or any(var.name not in sizes for var in needed):
            raise ArgumentError(
                f"cannot make up a value for `{parameter.name}`, which has no fixed shape",
                caller_span(),
                "Pass input_tensors=[...].",
            )
        values = {var: sizes[var.name] for var in needed}
        tensor = torch_allocator(sized_layout(parameter.name, kind, values, self._executable.default_device))()
        made, dtype, supply = torch.empty(tensor.shape, device=tensor.device), kind.dtype.stored, self.supply_type
        if supply in (TensorSupplyType.Zero, TensorSupplyType.One):
            made.fill_(supply is TensorSupplyType.One)
        elif supply is TensorSupplyType.Integer or not dtype.is_float:
            made.random_(0 if dtype.kind in ("bool", "uint") else -2, 2 if dtype.kind == "bool" else 3)
        elif supply in (TensorSupplyType.Normal, TensorSupplyType.Randn):
            made.normal_()
        else:
            made.uniform_(-1, 1)
        return tensor.copy_(made)

    def _both(self, reference: Callable[..., Any], input_tensors: Sequence[Any] | None) -> tuple[list[Any], list[Any]]:
        inputs = self._get_inputs() if input_tensors is None else input_tensors
        wanted, found = results_of(reference(*inputs)), results_of(self.func(*inputs))
        if not found or len(found) != len(wanted):
            raise AssertionError(f"the kernel returns {len(found)} tensors, and the reference {len(wanted)}")
        return found, wanted

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float = 1e-2,
        rtol: float = 1e-2,
        max_mismatched_ratio: float = 0.01,
    ) -> None:
        """Compare what the kernel and the reference return. By default 1% of the elements may be wrong."""
        for found, wanted in zip(*self._both(reference_program, input_tensors), strict=True):
            if wanted is not None:
                torch_assert_close(found, wanted, rtol, atol, max_mismatched_ratio, check_dtype=False)

    def manual_assert_close(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        *,
        manual_check_prog: Callable[[list[Any], list[Any]], object],
    ) -> None:
        manual_check_prog(*self._both(reference_program, input_tensors))

    def assert_consistent(self, repeat: int = 10) -> None:
        """Check that runs on the same inputs agree."""
        inputs = self._get_inputs()
        for _ in range(repeat):
            for first, second in zip(*self._both(self.func, inputs), strict=True):
                torch_assert_close(first, second, 1e-5, 1e-8, 0)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return (func or self.func)(*self._get_inputs())

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
        **options: Any,
    ) -> Any:
        """Milliseconds a call of the kernel, or of `func` on the same inputs."""
        inputs = self._get_inputs(dynamic_symbolic_constraints) if input_tensors is None else input_tensors
        timed = func or self.func
        return do_bench(lambda: timed(*inputs), warmup, rep, n_warmup, n_repeat, **options)
