"""The table that sets a probe beside its baselines, and the sentence that sums it up."""

from typing import Any

import numpy as np
import pandas as pd

from feelscope.directions.probing.choosing import HeldOut
from feelscope.directions.probing.examples import Examples
from feelscope.directions.probing.measures import Ranking, to_logits

PROBE, WORDS, LENGTH = "probe", "words", "length"
COLUMNS = ["method", "layer", "auroc", "low", "high", "recall", "chosen"]
COLUMNS += ["recall_low", "recall_high", "accuracy", "pooling", "source", "layer_auroc"]
WIDE = 0.3  # an interval of AUROC


class Scoreboard:
    """The figures of each layer, of the choice among them, and of the baselines."""

    def __init__(self, examples: Examples, fpr: float) -> None:
        self._examples, self._fpr = examples, fpr
        self._layers: dict[int, dict[str, Any]] = {}
        self._others: list[dict[str, Any]] = []
        self._held: dict[str, HeldOut] = {}

    def add_layer(self, layer: int, pooling: str, held: HeldOut) -> None:
        row = self._row(PROBE, held, layer, pooling)
        self._layers[layer] = row | {"layer_auroc": row["auroc"]}

    def add_choice(self, layer: int, pooling: str, nested: HeldOut) -> None:
        """The chosen layer's own figures won a contest, so its row gives the whole procedure's."""
        self._held[PROBE] = nested
        self._layers[layer] |= self._row(PROBE, nested, layer, pooling) | {"chosen": True}

    def add(
        self,
        method: str,
        held: HeldOut,
        layer: int | None = None,
        pooling: str | None = None,
        shuffled: np.ndarray | None = None,
    ) -> None:
        """Add a baseline. One that was fitted to `shuffled` labels is judged by them."""
        if shuffled is None:
            self._held[method] = held
        self._others.append(self._row(method, held, layer, pooling, shuffled))

    @property
    def baseline_scores(self) -> dict[str, np.ndarray]:
        return {method: held.tested for method, held in self._held.items() if method != PROBE}

    @property
    def found(self) -> bool:
        probe = self._ranking(PROBE)
        return bool(probe.auroc().low > 0.5) and probe.beats(self._ranking(LENGTH))

    @property
    def beats_words(self) -> bool:
        return self.found and self._ranking(PROBE).beats(self._ranking(WORDS))

    def table(self) -> pd.DataFrame:
        rows = [
            *self._layers.values(),
            *self._others,
            *self._left_out(PROBE),
            *self._left_out(WORDS),
        ]
        return pd.DataFrame(rows, columns=COLUMNS).astype({"layer": "Int64"})

    def sentence(self) -> str:
        probe, words, length = (self._ranking(x) for x in (PROBE, WORDS, LENGTH))
        auroc, low, high = probe.auroc()
        own = f"its AUROC on held-out groups is {auroc:.2f} [{low:.2f}, {high:.2f}]"
        theirs = f"{words.auroc().value:.2f}"
        if low <= 0.5:
            return (
                f"The probe is not shown to beat chance, or the words: {own}, and the words alone "
                f"give {theirs}."
            )
        if not self.found:
            return (
                f"The probe is not shown to read more than length, or to beat the words: {own}, "
                f"length alone gives {length.auroc().value:.2f}, and the words alone give {theirs}."
            )
        verb = "does worse than" if words.beats(probe) else "is not shown to beat"
        verb = "beats" if self.beats_words else verb
        return f"The probe {verb} the words: {own}, and the words alone give {theirs}."

    def notes(self) -> list[str]:
        """What leaving the sources out showed, and what the examples are too few to show."""
        sources, tried = self._examples.source_names, self._left_out(PROBE)
        notes = [
            f"Fitted without {x['source']}, the probe's AUROC on it is {x['auroc']:.2f} "
            f"[{x['low']:.2f}, {x['high']:.2f}]."
            for x in tried
        ]
        if len(sources) > 1 and (skipped := set(sources) - {x["source"] for x in tried}):
            notes.append(
                "A source is left out only if it and the others each hold every class. That is not "
                f"so of {', '.join(sorted(skipped))}, so the probe may be reading the source."
            )
        _, low, high = self._ranking(PROBE).auroc()
        if high - low > WIDE:
            notes.append(
                f"The interval is wide, as the rarest class is in only "
                f"{self._examples.fewest_groups:,} groups. More groups would narrow it."
            )
        return notes

    def _ranking(self, method: str) -> Ranking:
        return self._held[method].ranking(self._examples.targets, self._examples.groups)

    def _row(
        self,
        method: str,
        held: HeldOut,
        layer: int | None,
        pooling: str | None,
        shuffled: np.ndarray | None = None,
    ) -> dict[str, Any]:
        targets = self._examples.targets if shuffled is None else shuffled
        ranking = held.ranking(targets, self._examples.groups)
        accuracy = _accuracy(held, targets, range(held.splits.folds))
        return {"method": method, "layer": layer, "pooling": pooling} | self._figures(
            ranking, accuracy
        )

    def _left_out(self, method: str) -> list[dict[str, Any]]:
        held, targets, rows = self._held[method], self._examples.targets, []
        for part, source in enumerate(held.splits.sources, held.splits.folds):
            own = held.splits.parts[part]
            # No example of the source is training data here, so the folds' errors are not shared.
            groups = self._examples.groups[own]
            # The figure is about this source. If that is one group, its examples are the units.
            groups = groups if groups.min() < groups.max() else np.arange(len(groups))
            ranking = Ranking(held.scores[part, own], targets[own], groups)
            figures = self._figures(ranking, _accuracy(held, targets, range(part, part + 1)))
            rows.append({"method": f"{method}, source left out", "source": source} | figures)
        return rows

    def _figures(self, ranking: Ranking, accuracy: float) -> dict[str, Any]:
        auroc = zip(("auroc", "low", "high"), ranking.auroc(), strict=True)
        recall = zip(
            ("recall", "recall_low", "recall_high"), ranking.recall(self._fpr), strict=True
        )
        return {**dict(auroc), **dict(recall), "accuracy": accuracy, "chosen": False}


def _accuracy(held: HeldOut, targets: np.ndarray, parts: range) -> float:
    """How often the right class has the highest logit, when calibrated outside each part."""
    if targets.shape[1] == 1:
        return np.nan
    right = []
    for scores, own in zip(held.scores[parts], held.splits.parts[parts], strict=True):
        slope, intercept = to_logits(scores[~own], targets[~own])
        right.append((slope * scores[own] + intercept).argmax(1) == targets[own].argmax(1))
    return float(np.concatenate(right).mean())
