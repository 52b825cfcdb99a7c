"""The compiler's other modules from which programs import a name or two."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from corelane.compat import gaps, ttnn
from corelane.compat.ttl.buffers import data_type
from corelane.compat.ttl.operations import operation
from corelane.compat.ttlang import ttl_api as early
from corelane.dataflow.errors import Error

_WHY = "It has the language, and none of the compiler's own parts."


def _pykernel_gen(*args: Any, **kwargs: Any) -> Any:
    """The one name served the early dialect, which gave `block_factors`, and then became `ttl.operation`."""
    return (early.pykernel_gen if "block_factors" in kwargs else operation)(*args, **kwargs)


def add(package: str, language: Mapping[str, object]) -> None:
    for name in ("ttl", "operators", "pipe", "dataflow_buffer", "circular_buffer"):
        gaps.module(f"{package}.{name}", _WHY, **language)
    gaps.module(
        f"{package}.dtype_utils",
        _WHY,
        is_ttnn_tensor=lambda tensor: isinstance(tensor, ttnn.Tensor),
        torch_dtype_to_ttnn_datatype=data_type,
        format_name_to_ttnn_dtype=data_type,
    )
    gaps.module(f"{package}.diagnostics", _WHY, TTLangCompileError=Error)
    names = {name: getattr(early, name) for name in early.__all__}
    later = {"pykernel_gen": _pykernel_gen, "_detect_device_arch": lambda device: None}  # which means unknown
    gaps.module(f"{package}.ttl_api", _WHY, **names | later)
