"""`tvm`, as far as kernels use it to spell types and scalars, and scripts to name a target and to print a program."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

from corelane.compat import gaps
from corelane.compat.tilelang.testing import requires_package
from corelane.dataflow.frontend.engine.values import Scalar
from corelane.dataflow.frontend.tile import scalars, types
from corelane.tile import language

__all__ = ["DataType", "IRModule", "target", "testing", "tir", "tirx", "transform"]
__path__: list[str] = []
_WHY = "Corelane compiles tile programs without TVM."
__getattr__ = gaps.absent(__name__, _WHY)

DataType = types.dtype


def const(value: Any, dtype: object = None) -> Any:
    return value if dtype is None else types.cast(value, dtype)


class Target(str, AbstractContextManager["Target"]):
    """A target's name."""

    @property
    def kind(self) -> SimpleNamespace:
        return SimpleNamespace(name=self.split(" ")[0])

    @property
    def attrs(self) -> dict[str, str]:
        return dict(flag[1:].split("=", 1) for flag in self.split(" ") if flag.startswith("-") and "=" in flag)

    def __exit__(self, *_: object) -> None:
        pass


class IRModule(dict[str, Any]):
    """Programs by name."""

    def script(self) -> str:
        return "\n".join(map(str, self.values()))

    __str__ = script


gaps.check_calls(globals(), ("IRModule",))
gaps.check_class(Target, "tvm.target.Target")

_SHARED = (
    *("Cast", "Select", "And", "Or", "Not", "PrimFunc", "reinterpret", "if_then_else", "min", "max", "abs"),
    *("floordiv", "floormod", "truncdiv", "truncmod", "ceildiv", "shift_left", "shift_right"),
)
_SCALARS = {
    **{name: getattr(language, name) for name in _SHARED},
    **dict.fromkeys(("IntImm", "FloatImm"), lambda dtype, value: const(value, dtype)),
    **{"PrimExpr": Scalar, "Buffer": language.Buffer, "const": const, "Min": scalars.minimum, "Max": scalars.maximum},
}
tir, tirx = (gaps.module(f"{__name__}.{name}", _WHY, **_SCALARS) for name in ("tir", "tirx"))
target = gaps.module(f"{__name__}.target", _WHY, Target=Target)
testing = gaps.module(f"{__name__}.testing", _WHY, requires_package=requires_package)
transform = gaps.module(f"{__name__}.transform", _WHY, PassContext=lambda **settings: nullcontext())
