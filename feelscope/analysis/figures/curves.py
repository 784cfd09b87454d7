"""Panels of curves with their intervals: over turns, layers or steering strengths."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from feelscope.analysis.figures.style import MUTED, REFERENCE, fit, grid, legend_below
from feelscope.analysis.statistics.intervals import Interval

MOST_MARKERS = 16


@dataclass(frozen=True)
class Curve:
    label: str
    x: Sequence[float]
    y: Sequence[Interval]
    colour: str
    style: str = "-"


@dataclass(frozen=True)
class Panel:
    title: str
    x_label: str
    y_label: str
    curves: list[Curve]
    reach: float | None = None  # the axis runs from zero to at least this
    legend: bool = True
    least_span: float = 0  # of the axis, so that noise is not magnified into a pattern
    level: float | None = None  # a horizontal line
    null: tuple[int, float, float] | None = None  # x, low and high of the shuffled directions
    empty: str = "No data"  # shown in place of curves


def draw_curves(panels: list[Panel], columns: int, *, same_scale: bool = False) -> Figure:
    entries = max(len(panel.curves) * panel.legend for panel in panels)
    figure, axes = grid(len(panels), columns, 3.0 + 0.17 * entries)
    width = 100 // min(columns, len(panels))
    for panel, axis in zip(panels, axes, strict=True):
        axis.set_title(fit(panel.title, width))
        if any(np.isfinite(point.value) for curve in panel.curves for point in curve.y):
            _draw(axis, panel, width)
        else:
            axis.set_axis_off()
            axis.text(0.5, 0.5, panel.empty, ha="center", color=MUTED, transform=axis.transAxes)
    if same_scale:
        limits = [axis.get_ylim() for axis in axes if axis.axison] or [(0, 1)]
        for axis in axes:
            axis.set_ylim(np.min(limits), np.max(limits))
    return figure


def _draw(axis: Axes, panel: Panel, width: int) -> None:
    legend: dict[str, Artist] = {}
    for curve in panel.curves:
        legend[fit(curve.label, width + 10)] = _draw_curve(axis, curve, curve is panel.curves[0])
    if panel.level is not None:
        axis.axhline(panel.level, color=REFERENCE, linewidth=0.8, zorder=1)
    if panel.null:
        x, low, high = panel.null
        axis.axhspan(low, high, color=REFERENCE, alpha=0.16, linewidth=0, zorder=0)
        axis.vlines(x, low, high, color=MUTED, linewidth=3, zorder=1)
    axis.set(xlabel=panel.x_label, ylabel=fit(panel.y_label, 38))
    axis.grid(axis="y")
    if all(float(x).is_integer() for curve in panel.curves for x in curve.x):
        axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    bottom, top = axis.get_ylim()
    if panel.reach is not None:
        top = max(top, panel.reach)
        bottom = -0.03 * top
    spare = max(panel.least_span - (top - bottom), 0) / 2
    axis.set_ylim(bottom - spare, top + spare)
    if panel.legend:
        legend_below(axis, legend)


def _draw_curve(axis: Axes, curve: Curve, first: bool) -> Artist:
    """The first has larger dots, which still show when another curve lies on top of it."""
    value, low, high = np.array(curve.y, float).reshape(-1, 3).T
    solid = curve.style == "-"
    if len(value) == 1:
        axis.vlines(curve.x, low, high, color=curve.colour, alpha=0.5)
    axis.fill_between(curve.x, low, high, color=curve.colour, alpha=0.15, linewidth=0)
    (line,) = axis.plot(
        curve.x,
        value,
        linestyle=curve.style,
        color=curve.colour,
        linewidth=2 if solid else 1.3,
        marker="o" if len(value) <= MOST_MARKERS else "",
        markersize=(7 if first else 4.5) if solid else 3,
        zorder=3 if solid else 2,
    )
    return line
