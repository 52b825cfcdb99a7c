"""`tilelang.transform`: the keys of `pass_configs`, none of which changes a value."""

from __future__ import annotations


class _Keys:
    def __getattr__(self, name: str) -> str:
        prefix, _, rest = name.partition("_")
        if not name.isupper():
            raise AttributeError(name)
        return f"{prefix}.{rest}".lower()


PassConfigKey = _Keys()
