"""Layer × turn maps of one direction's reading."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from feelscope.analysis.figures.style import INK, fit, grid


def change_by_turn(
    profile: np.ndarray, conversation: np.ndarray, turn: np.ndarray, layers: list[int]
) -> pd.DataFrame:
    """[turn, layer]: the mean change from each conversation's first reading.

    Raw readings would show mostly each layer's own offset.
    """
    readings = pd.DataFrame(profile, index=turn, columns=layers).assign(whose=conversation)
    readings = readings.sort_index(kind="stable").dropna()
    first = readings.groupby("whose").transform("first")
    return (readings.drop(columns="whose") - first).groupby(level=0).mean()


def draw_maps(maps: dict[str, pd.DataFrame], marked_layer: int, unit: str) -> Figure:
    """[turn, layer] tables side by side, on one colour scale."""
    figure, axes = grid(len(maps), 3, 4.2)
    limit = max(table.abs().max(axis=None) for table in maps.values()) or 1
    for (title, table), axis in zip(maps.items(), axes, strict=True):
        # Layers that were not read stay blank.
        layers = range(min(table.columns), max(table.columns) + 1)
        turns = range(table.index.min(), table.index.max() + 1)
        extent = (turns[0] - 0.5, turns[-1] + 0.5, layers[0] - 0.5, layers[-1] + 0.5)
        image = axis.imshow(
            table.reindex(index=turns, columns=layers).T,
            cmap="RdBu_r",
            clim=(-limit, limit),
            extent=extent,
            origin="lower",
            aspect="auto",
            interpolation="nearest",
        )
        axis.axhline(marked_layer, color=INK, linewidth=0.8, linestyle=":")
        axis.set(title=fit(title, 90 // len(maps)), xlabel="Turn", ylabel="Layer")
        for ticks in (axis.xaxis, axis.yaxis):
            ticks.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.colorbar(image, ax=axes, label=fit(unit, 50), aspect=30, pad=0.01)
    return figure
