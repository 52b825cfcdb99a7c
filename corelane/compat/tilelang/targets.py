"""What TileLang's `target` means here."""

from typing import Any


def settings_for(given: dict[str, Any]) -> dict[str, Any]:
    """A script that names a GPU target means the device of its tensors, which may be standing in for one."""
    target = given.get("target")
    kind = target.get("kind") if isinstance(target, dict) else target
    names_gpu = isinstance(kind, str) and kind.split(" ")[0] in ("cuda", "hip", "cutedsl")
    return {**given, "target": None if names_gpu else kind}
