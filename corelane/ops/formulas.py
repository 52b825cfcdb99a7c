"""Elementwise functions as text: statements over `corelane.math` that iteration `x` into the result.

Text makes a cheap cache key, and lets the torch back end fuse whatever activation a model spells out.
"""

from __future__ import annotations

from typing import Any

import corelane.math

ACTIVATIONS = {
    **{name: f"x = {name}(x)" for name in ("relu", "gelu", "silu", "sigmoid", "tanh")},
    "gelu_tanh": "x = gelu(x, approximate='tanh')",
}


def evaluated(formula: str, x: Any) -> Any:
    names = {**vars(corelane.math), "inf": float("inf"), "nan": float("nan"), "x": x}
    exec(formula, names)
    return names["x"]
