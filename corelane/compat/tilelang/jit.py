"""`tilelang.jit` as a module. Importing it takes the decorator's place in `tilelang`, so it can be called too."""

import sys
from types import ModuleType
from typing import Any

from corelane.compat import gaps, tilelang
from corelane.compat.tilelang import JITKernel, compile, par_compile
from corelane.tile.functions import JITFunction as JITImpl

__all__ = ["JITImpl", "JITKernel", "compile", "jit", "par_compile"]
__getattr__ = gaps.absent(__name__)

jit: Any = tilelang.jit


class _Decorator(ModuleType):
    def __call__(self, func: Any = None, **settings: Any) -> Any:
        return jit(func, **settings)


sys.modules[__name__].__class__ = _Decorator
gaps.module(f"{__name__}.kernel", JITKernel=JITKernel)
