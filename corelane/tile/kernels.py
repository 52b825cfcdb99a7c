"""A compiled tile program, as a function of tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from corelane.dataflow.errors import ArgumentError, Error
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.engine.dependencies import Snapshot
from corelane.dataflow.frontend.engine.values import describe
from corelane.dataflow.frontend.tile.program import PrimFunc
from corelane.kernels.explicit import remember, settings_from
from corelane.kernels.pickling import LikeAFunction
from corelane.runtime.dispatch.dynamo import opaque, untraced
from corelane.runtime.dispatch.shortcuts import MISSED, RecordedCall, Shortcut
from corelane.runtime.dispatch.tile import CallPlan, TileExecutable
from corelane.runtime.driver import distributed_memory
from corelane.runtime.driver.pipeline import Settings
from corelane.runtime.memory.tensors import LIBRARIES, adopt, library_of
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
        if target and (mesh := distributed_memory.sunmmio_mesh(target)):  # modelled: it runs where its tensors are
            target, chosen["mesh"] = None, chosen.get("mesh") or mesh
        if (placements := chosen.pop("placements", None)) is not None:
            if mapping is not None:
                raise ArgumentError("`placements` decides where blocks run, so there is no `mapping`", caller_span())
            mapping = distributed_memory.Placed(placements)
        chosen["target"] = _TARGETS.get(target, target) if target else None
        return cls(out_idx, settings_from(Settings(), **chosen), mapping, given)

    def changed(self, **settings: Any) -> Options:
        return self.of(**{**self.given, **settings})


def blamed(error: Error) -> Error:
    """The error, pointing at the user's call if it is about the arguments."""
    error.span = error.span or (caller_span() if isinstance(error, ArgumentError) else None)
    return error


class Binding:
    """Where a program's tensors and scalars are among the parameters of the function that a user calls."""

    def __init__(self, executable: TileExecutable, names: Sequence[str]) -> None:
        self._names = names
        self.tensors, self.scalars = (
            [names.index(parameter.name) for parameter in group] for group in (executable.tensors, executable.scalars)
        )
        self._free = [place for n, place in enumerate(self.scalars) if n not in executable.sizing]

    def split(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return [values[n] for n in self.tensors], [values[n] for n in self.scalars]

    def teach(
        self,
        shortcut: Shortcut,
        plan: CallPlan,
        values: Sequence[Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        snapshot: Snapshot | None = None,
    ) -> None:
        """Have the shortcut learn a call that this plan has run."""
        call = RecordedCall.of(self._names, values, self.tensors, self._free, args, kwargs)
        launch = plan.flattened(self.tensors, len(values))
        shortcut.learn(call, lambda values: plan(*self.split(values)), launch, snapshot)


class JITKernel(LikeAFunction):
    """Call it with the program's parameters, less those in `out_idx`, which it allocates and returns."""

    def __init__(self, program: PrimFunc, options: Options) -> None:
        if not isinstance(program, PrimFunc):
            raise ArgumentError(f"expected a function marked @T.prim_func, not {describe(program)}", caller_span())
        program = distributed_memory.fitted(program, options.settings)
        self.prim_func, self.__name__ = program, program.kernel.name
        try:
            self.executable = TileExecutable(program, options.out_idx, options.settings, options.mapping)
        except Error as error:
            raise blamed(error) from None
        self._names = [parameter.name for parameter in self.executable.passed]
        self._is_scalar = [parameter.role == "scalar" for parameter in self.executable.passed]
        self._plans: dict[object, CallPlan] = {}
        self._shortcut = Shortcut()
        self.config: dict[str, Any] | None = None  # these three are set by autotuning
        self.latency: float | None = None
        self.ref_latency: float | None = None

    def __repr__(self) -> str:
        return f"<tile kernel {self.__name__}({', '.join(self._names)}) at {self.prim_func.kernel.span}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"cannot pickle {self}: pickle the @jit function that makes it")

    @opaque
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self._shortcut.attempt(args, kwargs)
            return self._run(args, kwargs) if result is MISSED else result
        except Error as error:
            blamed(error)
            raise

    @untraced
    def _run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        plan, tensors, scalars = self._prepare(args, kwargs)
        result = plan(tensors, scalars)
        if self._shortcut.is_due():
            values = (*args, *map(kwargs.get, self._names[len(args) :]))
            Binding(self.executable, self._names).teach(self._shortcut, plan, values, args, kwargs)
        return result

    def _prepare(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[CallPlan, list[Any], list[Any]]:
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
        if self.executable.sizing:
            key += self.executable.sizes_among(scalars).values()
        plan = self._plans.get(exact := tuple(key))
        if plan is None:
            remember(self._plans, exact, plan := CallPlan(self.executable, tensors, scalars), PLANS)
        return plan, tensors, scalars

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        """The derived program, as Python in the explicit language."""
        compiled = self.executable.compiled(self.executable.default_device)
        return compiled.sources.get("py") or compiled.text

    def get_profiler(self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto) -> Profiler:
        return Profiler(self, self.executable, tensor_supply_type)


@untraced
def compile(func: PrimFunc, out_idx: int | Sequence[int] | None = None, **settings: Any) -> JITKernel:
    """Make a `@T.prim_func` callable. It takes the settings of `@corelane.kernel`, and `mapping`."""
    return JITKernel(func, Options.of(out_idx, **settings))
