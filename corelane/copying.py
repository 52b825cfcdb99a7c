"""Copying and pickling kernels, as happens to a model that holds one."""

from __future__ import annotations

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
