"""`tilelang.transform`: the keys of `pass_configs`, none of which changes a value."""

from __future__ import annotations

from typing import Any

from corelane.compat import gaps


class _Keys:
    def __getattr__(self, name: str) -> str:
        prefix, _, rest = name.partition("_")
        if not name.isupper():
            raise AttributeError(name)
        return f"{prefix}.{rest}".lower()


PassConfigKey = _Keys()


def simplify_prim_func(function: Any) -> Any:
    """Every program is simplified."""
    return function


__getattr__ = gaps.absent(__name__)
