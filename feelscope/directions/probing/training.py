"""Training a probe and its baselines: the one call that the commands and the reader make."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from feelscope.device import default_device
from feelscope.directions.probing.baselines import length_alone, words_alone
from feelscope.directions.probing.choosing import fit_folds
from feelscope.directions.probing.examples import Examples, Values, numbered
from feelscope.directions.probing.measures import means
from feelscope.directions.probing.scoreboard import LENGTH, WORDS, Scoreboard
from feelscope.directions.probing.search import Peaks, Search, States
from feelscope.directions.probing.threshold import set_threshold
from feelscope.engine.directions import Directions
from feelscope.engine.pooling import PEAK, POOLINGS, WINDOW
from feelscope.errors import UserError


@dataclass(frozen=True)
class TrainedProbe:
    """A probe, and how it and its baselines did on groups that they had not seen."""

    directions: Directions
    table: pd.DataFrame
    sentence: str
    found: bool  # whether it beats both chance and length
    beats_words: bool
    scores: np.ndarray  # [example, K]: held-out logits
    targets: np.ndarray
    baseline_scores: dict[str, np.ndarray]
    fpr: float
    notes: list[str]  # the first is about the threshold

    def with_control(self, logits: np.ndarray, groups: Values | None = None) -> "TrainedProbe":
        """The same probe, with its threshold set on its `logits` [reply, K] for a control."""
        logits = np.reshape(logits, (len(logits), len(self.directions.names)))
        if not np.isfinite(logits).all():
            raise UserError("Some of the control's scores are NaN or infinite.")
        numbers = numbered(range(len(logits)) if groups is None else groups, "group")[0]
        negatives = [(own, numbers) for own in logits.T]
        threshold, note = set_threshold(negatives, self.fpr, "control replies")
        if threshold is not None:  # The table's recall is at another line, which may be far lower.
            false, true = (x.mean() for x in means(self.scores > threshold, self.targets))
            note += f" It flags {true:.0%} of the held-out positives, and {false:.0%} of the rest."
        directions = replace(self.directions, threshold=threshold)
        return replace(self, directions=directions, notes=[note, *self.notes[1:]])


def train_probe(
    examples: Examples,
    states: States,
    layers: Sequence[int],
    *,
    poolings: Sequence[str] = POOLINGS,
    peaks: Peaks | None = None,
    first_layer: int | None = 0,
    window: int = WINDOW,
    fpr: float = 0.01,
    seed: int = 0,
    device: torch.device | None = None,
) -> TrainedProbe:
    """Fit and judge a probe, with one layer's `states` in memory at a time.

    PEAK is fitted on means. If a text is longer than the window, it is a candidate only with
    `peaks`, which is called once. `first_layer` is the baseline that holds little but the words.
    """
    check_settings(poolings, fpr, seed)
    if peaks is None and examples.lengths.max() > window:
        poolings = [x for x in poolings if x != PEAK]
    if not len(layers) or not poolings:
        raise UserError(
            "A probe needs a layer and a pooling, and `peak` needs each token's reading."
        )
    layers = sorted({int(x) for x in layers})
    search = Search(examples, states, seed, device or default_device())
    fitted = layers if first_layer is None else sorted({first_layer, *layers})
    search.fit(fitted, poolings)
    if PEAK in poolings:
        search.add_peaks(peaks if examples.lengths.max() > window else None, window)

    places = [(layer, pooling) for layer in layers for pooling in poolings]
    primary, pooling = search.best(places)
    nested, chosen = search.nested(places), search.standardised(primary, pooling)
    by_layer = {n: search.nested([(n, x) for x in poolings]) for n in fitted}
    board = Scoreboard(examples, fpr)
    for layer in layers:
        board.add_layer(layer, search.best([(layer, x) for x in poolings])[1], by_layer[layer])
    board.add_choice(primary, pooling, nested)
    board.add(WORDS, words_alone(examples, search.splits, search.device))
    board.add(LENGTH, length_alone(examples, search.splits, search.device))
    if first_layer is not None:
        board.add(f"layer {first_layer}", by_layer[first_layer], first_layer)
    board.add("mean difference", *search.nested_mean_difference(layers))
    shuffled = np.random.default_rng(seed).permutation(examples.targets)
    held = fit_folds(chosen.features, shuffled, search.splits)[0]
    board.add("shuffled", held, primary, pooling, shuffled)

    directions, note = search.directions(places, fpr)
    null = chosen.null(examples.targets, seed)
    return TrainedProbe(
        replace(directions, window=window, null=null, metadata={"method": "probe"}),
        board.table(),
        board.sentence(),
        board.found,
        board.beats_words,
        nested.logits(examples.targets),
        examples.targets,
        board.baseline_scores,
        fpr,
        [note, *board.notes()],
    )


def check_settings(poolings: Sequence[str], fpr: float, seed: int) -> None:
    """Refuse what `train_probe` would, which a caller can do before any state is read."""
    if unknown := [x for x in poolings if x not in POOLINGS]:
        raise UserError(f"The pooling must be one of {', '.join(POOLINGS)}, not {unknown[0]!r}.")
    if not 0 < fpr < 1:
        raise UserError(f"The false-positive rate must be between 0 and 1, not {fpr}.")
    if seed < 0:
        raise UserError(f"The seed must be 0 or more, not {seed}.")
