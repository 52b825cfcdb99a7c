"""A compiled tile program, as a function of tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from corelane.dataflow.errors import ArgumentError, Error
from corelane.dataflow.frontend.builder import caller_span
from corelane.dataflow.frontend.values import describe
from corelane.dataflow.tile_frontend.program import PrimFunc
from corelane.kernels import remember, settings_from
from corelane.runtime import private
from corelane.runtime.pipeline import Settings
from corelane.runtime.tensors import LIBRARIES, adopt, library_of
from corelane.runtime.tile import Plan, TileExecutable
from corelane.tile.profiler import Profiler, TensorSupplyType

PLANS = 4096  # sets of layouts that a kernel remembers
_HINTS = ("pass_configs", "compile_flags", "execution_backend", "target_host", "verbose", "debug_root_path")
_TARGETS = {"auto": None, "c": "host", "cpu": "host", "llvm": "host"}


@dataclass(frozen=True)
class Options:
    """What `jit` and `compile` were told."""

    out_idx: int | Sequence[int] | None
    settings: Settings
    mapping: Any
    given: Mapping[str, Any]  # the keywords, as they were spelled

    @classmethod
    def of(cls, out_idx: int | Sequence[int] | None, mapping: Any = None, **keywords: Any) -> Options:
        given = {"out_idx": out_idx, "mapping": mapping, **keywords}
        chosen = {name: value for name, value in keywords.items() if name not in _HINTS}
        target = chosen.get("target")
        if target is not None and not isinstance(target, str):
            raise ArgumentError(f"`target` is a name, not {describe(target)}", caller_span())
        if isinstance(mapping, str) and mapping != "serial":
            raise ArgumentError(f'`mapping` is a dict or "serial", not {mapping!r}', caller_span())
        if target and (mesh := private.sunmmio_mesh(target)):  # a machine that we model: it runs where its tensors are
            target, chosen["mesh"] = None, chosen.get("mesh") or mesh
        if (placements := chosen.pop("placements", None)) is not None:
            if mapping is not None:
                raise ArgumentError("`placements` decides where blocks run, so there is no `mapping`", caller_span())
            mapping = private.Placed(placements)
        chosen["target"] = _TARGETS.get(target, target) if target else None
        return cls(out_idx, settings_from(Settings(), **chosen), mapping, given)

    def changed(self, **settings: Any) -> Options:
        return self.of(**{**self.given, **settings})


def blamed(error: Error) -> Error:
    """The error, pointing at the user's call if it is about the arguments."""
    error.span = error.span or (caller_span() if isinstance(error, ArgumentError) else None)
    return error


class JITKernel:
    """Call it with the program's parameters, less those in `out_idx`, which it allocates and returns."""

    def __init__(self, program: PrimFunc, options: Options) -> None:
        if not isinstance(program, PrimFunc):
            raise ArgumentError(f"expected a function marked @T.prim_func, not {describe(program)}", caller_span())
        program = private.fitted(program, options.settings)
        self.prim_func, self.__name__ = program, program.kernel.name
        try:
            self._executable = TileExecutable(program, options.out_idx, options.settings, options.mapping)
        except Error as error:
            raise blamed(error) from None
        self._names = [parameter.name for parameter in self._executable.passed]
        self._is_scalar = [parameter.role == "scalar" for parameter in self._executable.passed]
        self._plain = len(self._names) if not any(self._is_scalar) else -1  # how many tensors, if that is all it takes
        self._plans: dict[object, Plan] = {}
        self._last: Plan | None = None
        self.config: dict[str, Any] | None = None  # these three are set by autotuning
        self.latency: float | None = None
        self.ref_latency: float | None = None

    def __repr__(self) -> str:
        return f"<tile kernel {self.__name__}({', '.join(self._names)}) at {self.prim_func.kernel.span}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if len(args) == self._plain and not kwargs:
                if (plan := self._last) and plan.suits(*args):
                    return plan(args, ())
            plan, tensors, scalars = self._prepare(args, kwargs)
            return plan(tensors, scalars)
        except Error as error:
            blamed(error)
            raise

    def _prepare(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Plan, list[Any], list[Any]]:
        rest = self._names[len(args) :]
        if len(args) > len(self._names) or kwargs.keys() != set(rest):
            raise ArgumentError(
                f"{self.__name__}() takes {len(self._names)} arguments ({', '.join(self._names)}), and got "
                + " and ".join([str(len(args)), *(f"`{name}`" for name in kwargs)])
            )
        key: list[object] = []
        tensors, scalars = [], []
        for value, is_scalar in zip((*args, *map(kwargs.get, rest)), self._is_scalar):  # noqa: B905
            if is_scalar:
                scalars.append(value)
            else:
                library = LIBRARIES.get(type(value)) or library_of(value := adopt(value))
                key.append(library and library.key(value))
                tensors.append(value)
        if self._executable.sizing:
            key += self._executable.sizes_among(scalars).values()
        plan = self._plans.get(exact := tuple(key))
        if plan is None:
            remember(self._plans, exact, plan := Plan(self._executable, tensors, scalars), PLANS)
        self._last = plan
        return plan, tensors, scalars

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        """The derived program, as Python in the explicit language."""
        compiled = self._executable.compiled(self._executable.default_device)
        return compiled.sources.get("py") or compiled.text

    def get_profiler(self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto) -> Profiler:
        return Profiler(self, self._executable, tensor_supply_type)


def compile(func: PrimFunc, out_idx: int | Sequence[int] | None = None, **settings: Any) -> JITKernel:
    """Make a `@T.prim_func` callable. It takes the settings of `@corelane.kernel`, and `mapping`."""
    return JITKernel(func, Options.of(out_idx, **settings))
