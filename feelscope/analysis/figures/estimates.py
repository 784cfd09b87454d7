"""Estimates with their intervals, one a row."""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from feelscope.analysis.figures.style import INK, MUTED, REFERENCE, fit, grid
from feelscope.analysis.statistics.intervals import Interval


@dataclass(frozen=True)
class EstimateRow:
    label: str
    interval: Interval
    colour: str
    wider: Interval | None = None  # a second interval, drawn as a thin line
    filled: bool = True
    text: str = ""


@dataclass(frozen=True)
class Column:
    """One panel. The panels of a figure list the same labels in the same order."""

    title: str
    x_label: str
    rows: list[EstimateRow]
    bars: bool = False
    band: tuple[float, float] | None = None
    line: float | None = None


def draw_estimates(columns: list[Column]) -> Figure:
    labels = [fit(row.label, 56 if len(columns) == 1 else 38) for row in columns[0].rows]
    lines = max(label.count("\n") for label in labels)
    figure, axes = grid(len(columns), len(columns), 1.1 + (0.27 + 0.12 * lines) * len(labels))
    for column, axis in zip(columns, axes, strict=True):
        _draw(axis, column, 80 // len(columns))
        axis.set_yticks(range(len(labels)), labels if axis is axes[0] else [""] * len(labels))
    return figure


def _draw(axis: Axes, column: Column, width: int) -> None:
    if column.band:
        axis.axvspan(*column.band, color=REFERENCE, alpha=0.2, linewidth=0)
    if column.line is not None:
        axis.axvline(column.line, color=MUTED, linewidth=0.9, linestyle="--")
    for y, row in enumerate(column.rows):
        _draw_row(axis, y, row, column.bars)
    axis.set_title(fit(column.title, width))
    axis.set(xlabel=fit(column.x_label, width + 10), ylim=(len(column.rows) - 0.4, -0.6))
    axis.tick_params(axis="y", length=0)
    axis.spines["left"].set_visible(column.bars)
    axis.grid(axis="x")
    axis.margins(x=0.12)
    if column.bars:
        axis.set_xlim(0, max(axis.get_xlim()[1], 1))


def _draw_row(axis: Axes, y: int, row: EstimateRow, bars: bool) -> None:
    value, low, high = row.interval
    if bars:
        axis.barh(y, value, 0.66, color=row.colour, alpha=0.85 if row.filled else 0.5)
    else:
        face = row.colour if row.filled else "white"
        axis.plot(value, y, "o", color=row.colour, markerfacecolor=face, zorder=4)
    ink = INK if bars else row.colour
    axis.plot([low, high], [y, y], color=ink, linewidth=2.2, solid_capstyle="butt")
    if row.wider:
        ends = [row.wider.low, row.wider.high]
        axis.plot(ends, [y, y], color=ink, linewidth=0.8, marker="|", markersize=5)
    if row.text:
        ends = [x for x in (value, high, row.wider.high if row.wider else 0) if np.isfinite(x)]
        at, ground = (max(ends, default=0), y), {"color": "white", "pad": 1, "alpha": 0.8, "lw": 0}
        axis.annotate(
            row.text, at, (6, 0), textcoords="offset points", va="center", size=9, bbox=ground
        )
