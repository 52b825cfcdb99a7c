"""What TileLang's `target` means here."""

from typing import Any

from corelane.compat.tilelang.kernels import kernel_for
from corelane.compat.tilelang.tvm import Target
from corelane.tile.kernels import ADAPTER


def settings_for(given: dict[str, Any]) -> dict[str, Any]:
    """A script that names a GPU target means the device of its tensors, which may be standing in for one."""
    target = given.get("target")
    kind = target.get("kind") if isinstance(target, dict) else str(target) if isinstance(target, Target) else target
    names_gpu = isinstance(kind, str) and kind.split(" ")[0] in ("cuda", "hip", "cutedsl")
    return {**given, "target": None if names_gpu else kind, ADAPTER: kernel_for}


def determine_target(target: str = "auto", return_object: bool = False) -> Target:
    return Target("cuda" if target == "auto" else target)
