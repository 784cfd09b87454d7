"""The figure of a probe: each layer beside the baselines, and what each rate of alarms catches."""

from pathlib import Path

import numpy as np
import pandas as pd

from feelscope.analysis.statistics.intervals import Interval
from feelscope.reporting.figures import style
from feelscope.reporting.figures.curves import Curve, Panel, draw_curves

COLOURS = {"probe": style.TREATED, "words": style.CONTROL, "length": style.REFERENCE}
COLOURS |= {"layer 0": style.STEERED, "mean difference": style.THOUGHT, "shuffled": style.YARDSTICK}
RATES = np.linspace(0, 1, 201)


def save_figure(scores: pd.DataFrame, held_out: pd.DataFrame, stem: Path) -> None:
    layers = scores[scores.method == "probe"]
    ends = [layers.layer.min(), layers.layer.max()]
    points = list(map(Interval, layers.layer_auroc, layers.low, layers.high))
    by_layer = [Curve("probe", list(layers.layer), points, COLOURS["probe"])]
    for method, auroc in zip(scores.method, scores.auroc, strict=True):
        if method in COLOURS and method != "probe":
            by_layer.append(Curve(method, ends, _bare([auroc] * 2), COLOURS[method], "--"))
    caught = [
        Curve(x, list(RATES), _recalls(held_out, x), colour, "-" if x == "probe" else "--")
        for x, colour in COLOURS.items()
        if x in held_out
    ]
    title = f"Each layer, of which {layers.layer[layers.chosen].iloc[0]} was chosen"
    panels = [
        Panel(title, "Layer", "AUROC on unseen groups", by_layer, level=0.5),
        Panel("What each rate of false alarms catches", "False-positive rate", "Recall", caught),
    ]
    with style.house_style():
        style.save(draw_curves(panels, 2, one_legend=True).figure, stem)


def _recalls(held_out: pd.DataFrame, method: str) -> list[Interval]:
    """The ROC curve. With many classes it is the mean of theirs."""
    curves = []
    for _, own in held_out.groupby("direction"):
        found, rest = own[method][own.label], own[method][~own.label]
        lines = np.quantile(rest, 1 - RATES, method="higher")
        curves.append(1 - np.searchsorted(np.sort(found), lines, "right") / len(found))
    return _bare(np.mean(curves, axis=0).tolist())


def _bare(values: list[float]) -> list[Interval]:
    return [Interval(x, np.nan, np.nan) for x in values]
