"""Copying and pickling kernels, as happens to a model that holds one."""

from __future__ import annotations

import sys
from importlib import import_module
from types import ModuleType
from typing import Any, Self


class LikeAFunction:
    """As with a function, a copy is the thing itself, and a pickle is its name. Compiled code could go in neither."""

    __qualname__: str
    _origin: tuple[Any, dict[str, Any]] | None = None  # what `using` made it from, and with which settings

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        return (_using, self._origin) if self._origin else self.__qualname__

    def _variant(self, settings: dict[str, Any]) -> Self:
        """A real copy, for `using` to change."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _origin=(self, settings))
        return other


def _using(origin: Any, settings: dict[str, Any]) -> Any:
    return origin.using(**settings)


_MOVED = {
    "corelane.copying": __name__,
    "corelane.dataflow.dtypes": "corelane.dataflow.ir.dtypes",
    "corelane.dataflow.frontend.functions": "corelane.dataflow.frontend.explicit.functions",
    "corelane.dataflow.frontend.signature": "corelane.dataflow.frontend.explicit.signature",
    "corelane.dataflow.frontend.values": "corelane.dataflow.frontend.engine.values",
    "corelane.dataflow.placements": "corelane.dataflow.frontend.placements",
    "corelane.dataflow.sharding": "corelane.dataflow.ir.sharding",
    "corelane.dataflow.tile_frontend": "corelane.dataflow.frontend.tile",
    "corelane.dataflow.tile_frontend.types": "corelane.dataflow.frontend.tile.types",
    "corelane.ops.attending": "corelane.ops.flash_attention",
    "corelane.runtime.shards": "corelane.runtime.memory.shards",
}
"""A pickle names the module that defined each of its values, so a release's modules stay within its reach."""


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(import_module(_MOVED[self.__name__]), name)


sys.modules.update({old: _Moved(old) for old in _MOVED})
