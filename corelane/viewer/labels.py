"""Tells kernels of one name apart, by the first thing in which their calls differ."""

from __future__ import annotations

from collections.abc import Sequence

from corelane.viewer import summary
from corelane.viewer.study import Scene, Study

_MOST_DIFFERENCES = 2


def _traits(study: Study) -> dict[str, str]:
    kernel, options = study.kernel, study.compiled.settings.options
    traits = {"place": f"at {summary.place(kernel.span)}"}
    traits |= {f"={name}": f"{name}={value}" for name, value in study.compiled.constants}
    for tensor in kernel.tensors:
        traits[f"{tensor.name} shape"] = f"{tensor.name} {summary.shape_text(tensor, study.scalars)}"
        traits[f"{tensor.name} type"] = f"{tensor.name} {tensor.dtype}"
    traits |= {f"={name}": f"{name}={value}" for name, value in (*study.scalars.items(), *options.items())}
    return traits | {"mesh": f"on {study.mesh.hardware.name}"}


def qualifiers(studies: Sequence[Study]) -> list[str]:
    """For each, such as ` (causal=True)`; nothing for one that has no namesake."""
    traits, found = list(map(_traits, studies)), []
    for study, own in zip(studies, traits, strict=True):
        rivals = [
            theirs for other, theirs in zip(studies, traits, strict=True) if other.kernel.name == study.kernel.name
        ]
        words = []
        for key, value in own.items():
            if len(alike := [theirs for theirs in rivals if theirs.get(key) == value]) < len(rivals):
                rivals = alike
                words.append(value)
        found.append(f" ({', '.join(words[:_MOST_DIFFERENCES])})" if words else "")
    return found


def labelled(studies: Sequence[Study]) -> list[tuple[Scene, str]]:
    """Every scene, with its title."""
    pairs = zip(studies, qualifiers(studies), strict=True)
    return [(scene, scene.title + qualifier) for study, qualifier in pairs for scene in study.scenes]
