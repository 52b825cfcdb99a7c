"""Builds SVG elements, with every name and value escaped, and holds the pictures' colours."""

from __future__ import annotations

import re
from html import escape

from corelane.dataflow.timing.breakdown import State

COLOURS: dict[State, str] = {
    "compute": "#22a05a",
    "issue": "#0f766e",
    "transfer": "#7db3ee",
    "input": "#f5b13d",
    "space": "#cdd3dc",
    "peer": "#ec8fc0",
    "queued": "#b9a8e6",
}
INK, FAINT, FAULT, TREE = "#1e293b", "#64748b", "#dc2626", "#9333ea"
HEAT = ("#e6eaf0", "#c3dafa", "#8fb8f3", "#5590e8", "#2563d6", "#1a3fa0", "#0f1f5c")
"""From an idle link to a full one."""

PALE, HELD, BUSIEST = "#fefefe", "#b7791f", "#ea580c"  # the same in the dark

DARK = {
    **{"white": "#171d27", INK: "#e2e8f0", FAINT: "#a3b0c2", TREE: "#c084fc", COLOURS["space"]: "#566274"},
    **dict(zip(HEAT, ("#283140", "#27406b", "#2f5aa3", "#3f7ddb", "#6aa3f5", "#a5c8fb", "#e3eeff"), strict=True)),
    **{"#f8fafc": "#1c2430", "#cbd5e1": "#3b4759", "#334155": "#3d4c64", "#f3ead8": "#3a3322"},
    **{"#fff7e6": "#332a17", "#fdeef6": "#3d2232", "#f3e8ff": "#32234a"},
}
"""What the page shows in place of the pictures' colours, where the system is dark."""

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _plain(value: object) -> str:
    return f"{value:.1f}".removesuffix(".0") if isinstance(value, float) else escape(_NOT_XML.sub("\ufffd", str(value)))


def element(tag: str, /, *children: str, **attributes: object) -> str:
    """`children` are elements. `stroke_width` gives `stroke-width`, and None leaves an attribute out."""
    pairs = (f' {key.strip("_").replace("_", "-")}="{_plain(v)}"' for key, v in attributes.items() if v is not None)
    return f"<{tag}{''.join(pairs)}" + (f">{''.join(children)}</{tag}>" if children else "/>")


def text(words: str, x: float, y: float, size: float = 12, anchor: str | None = "middle", **attributes: object) -> str:
    return element("text", _plain(words), x=x, y=y, font_size=size, text_anchor=anchor, **attributes)


def tip(words: str) -> str:
    return element("title", _plain(words))


def box(x: float, y: float, width: float, height: float, fill: str, /, *children: str, **attributes: object) -> str:
    return element("rect", *children, x=x, y=y, width=width, height=height, fill=fill, **attributes)


def path(data: str, **attributes: object) -> str:
    return element("path", d=data, **attributes)


def picture(width: float, height: float, /, *children: str, **attributes: object) -> str:
    style = {"font_family": "system-ui, Helvetica, Arial, sans-serif", "fill": INK}
    return element("svg", *children, viewBox=f"0 0 {width:.0f} {height:.0f}", **style, **attributes)


def dark_rules() -> str:
    """A style sheet that gives the pictures their colours in the dark."""
    names = ("fill", "stroke", "color")
    rules = (f'[{name}="{light}"]{{{name}:{dark}}}' for light, dark in DARK.items() for name in names)
    return f"@media (prefers-color-scheme: dark) {{{''.join(rules)}}}"


def heat(load: float) -> str:
    """The colour of a link that is busy for this share of the time."""
    return HEAT[0] if load <= 0 else HEAT[1 + min(int(load * (len(HEAT) - 1)), len(HEAT) - 2)]


def arrowhead(x: float, y: float, dx: float, dy: float, size: float) -> str:
    """Path data for a triangle with its point at (x, y), heading along (dx, dy)."""
    length = (dx * dx + dy * dy) ** 0.5 or 1
    u, v = dx / length * size, dy / length * size
    return f"M{x:.1f} {y:.1f}l{-u - v / 2:.1f} {-v + u / 2:.1f}l{v:.1f} {-u:.1f}z"


def shortened(words: str, most: int) -> str:
    return words if len(words) <= most else words[: most - 1] + "…"
