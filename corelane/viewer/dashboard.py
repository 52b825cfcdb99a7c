"""One offline page that compares chips on a GEMM: rooflines, the memory hierarchy and the diagnostics."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from itertools import cycle
from typing import Any

from corelane.dataflow.timing.gemm import Gemm
from corelane.dataflow.timing.roofline import Roofline
from corelane.dataflow.timing.units import bytes_text, size_text
from corelane.viewer import tables

_COLOURS = ("#2563eb", "#d97706", "#059669", "#db2777", "#7c3aed", "#0891b2", "#65a30d", "#64748b")
_ROOF_POINTS = 60  # a line answers the pointer only near one of its points
_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #1e293b; background: #f1f5f9; max-width: 1200px; margin: auto;
  padding: 16px }
h1 { font-size: 22px; margin: 0 } h2 { font-size: 16px; margin: 0 0 6px } h3 { font-size: 14px; margin: 12px 0 4px }
section { background: white; border-radius: 8px; padding: 14px 16px; margin: 14px 0; overflow-x: auto }
p { margin: 4px 0; color: #475569 } table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: 4px 10px 4px 0; border-bottom: 1px solid #e2e8f0 }
.CRITICAL { color: #b91c1c } .WARNING { color: #b45309 } .INFO { color: #1d4ed8 }
@media (prefers-color-scheme: dark) { html { background: #f1f5f9; filter: invert(0.92) hue-rotate(180deg) } }
"""


def _table(table: tables.Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    heading, *rest = table
    return f"<table>{row(heading, 'th')}{''.join(row(cells, 'td') for cells in rest)}</table>"


def _chart(figure: Any, name: str, height: int, with_library: bool) -> str:
    figure.update_layout(template="plotly_white", height=height, margin={"l": 60, "r": 20, "t": 20, "b": 50})
    config = {"displaylogo": False, "showSendToCloud": False, "modeBarButtonsToRemove": ["sendChartToCloud"]}
    return str(figure.to_html(full_html=False, include_plotlyjs=with_library, div_id=name, config=config))


def _rooflines(gemms: Sequence[Gemm], others: Sequence[tuple[str, Roofline]]) -> str:
    import plotly.graph_objects as go

    entries: list[tuple[str, Roofline, Gemm | None]] = [(g.hardware.title, g.roofline, g) for g in gemms]
    entries += [(name, roofline, None) for name, roofline in others]
    marks = [x for _, r, g in entries for x in (r.ridge, r.intensity, g.without_reuse.intensity if g else 0) if x]
    low, high = min(marks, default=1) / 8, max(marks, default=1) * 4
    figure = go.Figure()
    for number, ((name, roofline, gemm), colour) in enumerate(zip(entries, cycle(_COLOURS))):
        common = {"name": escape(name, quote=False), "legendgroup": str(number)}
        xs = sorted([roofline.ridge, *(low * (high / low) ** (n / _ROOF_POINTS) for n in range(_ROOF_POINTS + 1))])
        ys = [min(roofline.peak, x * roofline.bandwidth) / 1e12 for x in xs]
        roof = f"at most %{{y:,.3~f}} TFLOP/s at %{{x:,.1f}} FLOP/byte; the ridge is at {roofline.ridge:,.0f}"
        figure.add_scatter(x=xs, y=ys, mode="lines", line_color=colour, hovertemplate=roof, **common)
        points = [(roofline.intensity, gemm.attainable if gemm else roofline.attainable, "circle", "predicted")]
        if gemm is not None:
            plain = gemm.unshared
            points = [] if gemm.overflow else [*points, (plain.intensity, plain.attainable, "circle-open", "no reuse")]
        for x, y, symbol, label in points:
            figure.add_scatter(
                **{"x": [x], "y": [y / 1e12], "mode": "markers", "showlegend": False, **common},
                marker={"symbol": symbol, "size": 16 if "open" in symbol else 11, "color": colour, "line_width": 2},
                hovertemplate=f"{label}: %{{y:,.3~f}} TFLOP/s at %{{x:,.1f}} FLOP/byte",
            )
    figure.update_xaxes(type="log", title="FLOP for each byte of DRAM traffic", dtick="D2", tickformat=",~g")
    figure.update_yaxes(type="log", title="TFLOP/s", dtick="D2", tickformat=",~g")
    return _chart(figure, "rooflines", 460, with_library=True)


def _traffic(gemms: Sequence[Gemm]) -> str:
    import plotly.graph_objects as go

    names = [escape(gemm.hardware.name, quote=False) for gemm in gemms]
    figure = go.Figure()
    for label, colour, values in (
        ("into and out of the cores' SRAM", "#94a3b8", [gemm.loaded_bytes for gemm in gemms]),
        ("to and from DRAM", "#2563eb", [gemm.dram_bytes for gemm in gemms]),
        ("the least possible", "#059669", [gemm.ideal_bytes for gemm in gemms]),
    ):
        texts = list(map(bytes_text, values))
        figure.add_bar(y=names, x=[value / 1e6 for value in values], name=label, marker_color=colour, text=texts)
    figure.update_traces(orientation="h", textposition="outside", textfont_size=11, constraintext="none")
    figure.update_layout(legend={"orientation": "h", "y": 1, "yanchor": "bottom"})
    figure.update_xaxes(title="MB moved, predicted")
    figure.update_yaxes(autorange="reversed")
    return _chart(figure, "traffic", 110 + 62 * len(gemms), with_library=False)


def _hierarchy(gemms: Sequence[Gemm]) -> tables.Table:
    rows = [["device", "DRAM →", "shared through →", "SRAM of each core →", "accumulator"]]
    for gemm in gemms:
        hardware = gemm.hardware
        capacity = f"{hardware.dram_gigabytes:.3g} GB" if hardware.dram_bytes else "unknown size"
        shared = {"cache": f"a cache of {size_text(hardware.cache_bytes or 0)}", "none": "nothing"}
        dram = f"{capacity} at {tables.bandwidth_text(hardware)}"
        sram = f"{size_text(gemm.sram_bytes)} used of {size_text(gemm.sram_capacity)}"
        rows.append([hardware.name, dram, shared.get(gemm.sharing, "multicast"), sram, tables.accumulator_text(gemm)])
    return rows


def _diagnostics(gemm: Gemm) -> str:
    items = "".join(
        f'<p><b class="{d.severity}">{d.severity}</b> {escape(d.message)} {escape(d.action)}</p>'
        for d in gemm.diagnostics
    )
    return f"<h3>{escape(gemm.hardware.title)}</h3>{items or '<p>Nothing stands out.</p>'}"


def dashboard(title: str, gemms: Sequence[Gemm], others: Sequence[tuple[str, Roofline]] = ()) -> str:
    """`others` are further points for the roofline chart, with their chips' names."""
    legend = "A line is the most that a chip can reach. A dot is this GEMM; a ring is the same if no read were shared."
    sections = [("Rooflines", f"<p>{legend}</p>{_rooflines(gemms, others)}")]
    if gemms:
        sections.insert(0, ("Comparison", _table(tables.comparison_table(gemms))))
        sections.insert(1, ("Recommended tile", _table(tables.recommendation_table(gemms))))
        sections.append(("Memory hierarchy", _table(_hierarchy(gemms)) + _traffic(gemms)))
        sections.append(("Diagnostics", "".join(map(_diagnostics, gemms))))
    lead = "".join(f"{escape(text)}. " for text in dict.fromkeys(map(tables.heading, gemms)))
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<link rel="icon" href="data:,"><title>{escape(title)}</title><style>{_STYLE}</style>'
        f"<h1>{escape(title)}</h1><p>{lead}{tables.CAVEAT}</p>"
        + "".join(f"<section><h2>{name}</h2>{content}</section>" for name, content in sections)
        + "</html>"
    )
