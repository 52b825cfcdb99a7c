"""A compiled tile program, as a function of tensors."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from corelane.dataflow.errors import ArgumentError, Error
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.engine.values import describe
from corelane.dataflow.frontend.guards.guards import UNGUARDED, Guards
from corelane.dataflow.frontend.tile.program import PrimFunc
from corelane.kernels.explicit import settings_from
from corelane.kernels.pickling import LikeAFunction
from corelane.runtime.dispatch.dispatcher import Dispatcher, Route, blamed, bound
from corelane.runtime.dispatch.dynamo import untraced
from corelane.runtime.dispatch.tile import TileExecutable
from corelane.runtime.dispatch.variants import Variants
from corelane.runtime.driver import distributed_memory
from corelane.runtime.driver.session import Settings
from corelane.tile import inlining
from corelane.tile.profiler import Profiler, TensorSupplyType

_HINTS = ("pass_configs", "compile_flags", "execution_backend", "target_host", "verbose", "debug_root_path")
ADAPTER = "_adapter"  # the keyword by which an adapter gives its own maker of kernels, in place of JITKernel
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
        chosen = {name: value for name, value in keywords.items() if name not in (*_HINTS, ADAPTER)}
        target = chosen.get("target")
        if target is not None and not isinstance(target, str):
            raise ArgumentError(f"`target` is a name, not {describe(target)}", caller_span())
        if isinstance(mapping, str) and mapping != "serial":
            raise ArgumentError(f'`mapping` is a dict or "serial", not {mapping!r}', caller_span())
        if target and (mesh := distributed_memory.sunmmio_mesh(target)):  # modelled: it runs where its tensors are
            target, chosen["mesh"] = None, chosen.get("mesh") or mesh
        if (placements := chosen.pop("placements", None)) is not None:
            mapping = distributed_memory.Placed(placements, mapping)
        chosen["target"] = _TARGETS.get(target, target) if target else None
        return cls(out_idx, settings_from(Settings(), **chosen), mapping, given)

    def changed(self, **settings: Any) -> Options:
        return self.of(**{**self.given, **settings})

    def kernel(self, program: PrimFunc) -> JITKernel:
        made: JITKernel = self.given.get(ADAPTER, JITKernel)(program, self)
        return made


class JITKernel(Dispatcher, LikeAFunction):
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
        passed = self.executable.passed
        signature = inspect.Signature(
            [inspect.Parameter(p.name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for p in passed]
        )
        super().__init__(signature, [parameter.role == "scalar" for parameter in passed], Variants())
        self.config: dict[str, Any] | None = None  # these three are set by autotuning
        self.latency: float | None = None
        self.ref_latency: float | None = None

    def __repr__(self) -> str:
        return f"<tile kernel {self.__name__}({', '.join(self._names)}) at {self.prim_func.kernel.span}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"cannot pickle {self}: pickle the @jit function that makes it")

    def _check_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        raise ArgumentError(
            f"{self.__name__}() takes {len(self._names)} arguments ({', '.join(self._names)}), and got "
            + " and ".join([str(len(args)), *(f"`{name}`" for name in kwargs)])
        )

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any], dry: bool = False) -> Any:
        if not inlining.is_inlined(args, kwargs):
            return super()._dispatch(args, kwargs, dry)
        return inlining.inlined(self.executable, bound(self.__name__, self.signature.bind, args, kwargs), "")

    def _route(self, values: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Route, Guards]:
        return self.executable.route(self._names, values), UNGUARDED

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        """The derived program, as Python in the explicit language."""
        compiled = self.executable.compiled(self.executable.default_device)
        return compiled.sources.get("py") or compiled.text

    def get_profiler(self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto) -> Profiler:
        return Profiler(self, self.executable, tensor_supply_type)


@untraced
def compile(func: PrimFunc, out_idx: int | Sequence[int] | None = None, **settings: Any) -> JITKernel:
    """Make a `@T.prim_func` callable. It takes the settings of `@corelane.kernel`, and `mapping`."""
    return Options.of(out_idx, **settings).kernel(func)
