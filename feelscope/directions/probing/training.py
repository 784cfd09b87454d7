"""Training a probe at every layer, and choosing among the layers and poolings inside the folds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from feelscope.device import default_device
from feelscope.directions.probing.baselines import length_alone, words_alone
from feelscope.directions.probing.choosing import TIE, HeldOut, choose, fit_folds, merit
from feelscope.directions.probing.examples import Examples, Splits, Values, numbered
from feelscope.directions.probing.layers import LayerFit, Standardised
from feelscope.directions.probing.measures import to_logits
from feelscope.directions.probing.scoreboard import LENGTH, WORDS, Scoreboard
from feelscope.directions.probing.threshold import set_threshold
from feelscope.engine.directions import Directions
from feelscope.engine.pooling import LAST, MEAN, PEAK, POOLINGS, WINDOW
from feelscope.errors import UserError
from feelscope.progress import progress

States = Callable[[int, str], np.ndarray]  # a layer and MEAN or LAST, to [example, hidden]
Peaks = Callable[[Directions], np.ndarray]  # candidates, to their PEAK readings [example, layer, K]
Place = tuple[int, str]  # a layer and a pooling


@dataclass(frozen=True)
class TrainedProbe:
    """A probe, and how it and its baselines did on groups that they had not seen."""

    directions: Directions
    table: pd.DataFrame
    sentence: str
    found: bool  # whether it beats both chance and length
    beats_words: bool
    scores: np.ndarray  # [example, K]: held-out logits
    baseline_scores: dict[str, np.ndarray]
    fpr: float
    notes: list[str]  # the first is about the threshold

    def with_control(self, logits: np.ndarray, groups: Values | None = None) -> "TrainedProbe":
        """The same probe, with its threshold set on its `logits` [reply, K] for a control."""
        logits = np.reshape(logits, (len(logits), len(self.directions.names)))
        if not np.isfinite(logits).all():
            raise UserError("Some of the control's scores are NaN or infinite.")
        numbers = numbered(range(len(logits)) if groups is None else groups, "group")[0]
        threshold, note = set_threshold(
            [(x, numbers) for x in logits.T], self.fpr, "control replies"
        )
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
    search = _Search(examples, states, seed, device or default_device())
    search.fit(sorted({*layers, *([] if first_layer is None else [first_layer])}), poolings)
    if PEAK in poolings:
        search.add_peaks(peaks if examples.lengths.max() > window else None, window)

    places = [(layer, pooling) for layer in layers for pooling in poolings]
    primary, pooling = search.best(places)
    nested, chosen = search.nested(places), search.standardised(primary, pooling)
    by_layer = {n: search.nested([(n, x) for x in poolings]) for n, _ in search.fits}
    board = Scoreboard(examples, fpr)
    for layer in layers:
        board.add_layer(layer, search.best([(layer, x) for x in poolings])[1], by_layer[layer])
    board.add_choice(primary, pooling, nested)
    board.add(WORDS, words_alone(examples, search.splits, search.device))
    board.add(LENGTH, length_alone(examples, search.splits, search.device))
    if first_layer is not None:
        board.add(f"layer {first_layer}", by_layer[first_layer], first_layer)
    plain = {place: x for place, x in search.plain.items() if place[0] in layers}
    best = max(plain, key=lambda place: merit(plain[place].tested, examples.targets))
    board.add("mean difference", choose(list(plain.values())), *best)
    shuffled = np.random.default_rng(seed).permutation(examples.targets)
    held = fit_folds(chosen.features, shuffled, search.splits)[0]
    board.add("shuffled", held, primary, pooling, shuffled)

    threshold, note = search.threshold((primary, pooling), fpr)
    directions = Directions(
        examples.names,
        layers=layers,
        primary_layer=primary,
        pooling=pooling,
        window=window,
        threshold=threshold,
        null=chosen.null(examples.targets, seed),
        metadata={"method": "probe"},
        **search.arrays(layers, pooling, primary),
    )
    return TrainedProbe(
        directions,
        board.table(),
        board.sentence(),
        board.found,
        board.beats_words,
        _logits(nested, examples.targets),
        board.baseline_scores,
        fpr,
        [note, *board.notes()],
    )


def check_settings(poolings: Sequence[str], fpr: float, seed: int) -> None:
    """Refuse what `train_probe` would, which a caller can do before any state is read."""
    if unknown := [x for x in poolings if x not in POOLINGS]:
        raise UserError(f"The pooling must be one of {', '.join(POOLINGS)}, not {unknown[0]!r}.")
    if not 0 < fpr < 1:
        raise UserError(
            f"The false-positive rate must be between 0 and 1, such as 0.01, not {fpr}."
        )
    if seed < 0:
        raise UserError(f"The seed must be 0 or more, not {seed}.")


class _Search:
    """The fits at each layer and pooling."""

    def __init__(self, examples: Examples, states: States, seed: int, device: torch.device) -> None:
        self.examples, self.targets, self.splits = (
            examples,
            examples.targets,
            Splits(examples, seed),
        )
        self._states, self._seed, self.device = states, seed, device
        self.fits: dict[Place, LayerFit] = {}
        self.plain: dict[Place, HeldOut] = {}  # the mean difference

    def standardised(self, layer: int, pooling: str) -> Standardised:
        states = self._states(layer, MEAN if pooling == PEAK else pooling)
        what = f"The states at layer {layer}"
        if states.ndim != 2 or len(states) != len(self.examples):
            shape = list(states.shape)
            raise UserError(f"{what} have the shape {shape}, not [{len(self.examples)}, hidden].")
        return Standardised(states, self.device, what)

    def fit(self, layers: list[int], poolings: Sequence[str]) -> None:
        pooled = sorted({LAST if x == LAST else MEAN for x in poolings})
        with progress("Fitting probes", len(layers) * len(pooled)) as advance:
            for place in ((layer, pooling) for layer in layers for pooling in pooled):
                self._fit(place, self.standardised(*place))
                advance()

    def _fit(self, place: Place, states: Standardised) -> None:
        self.fits[place] = LayerFit.of(states, self.targets, self.splits, self._seed)
        solver = states.by_mean_difference
        self.plain[place] = fit_folds(states.features, self.targets, self.splits, solver)[0]

    def add_peaks(self, peaks: Peaks | None, window: int) -> None:
        """Judge the fits on means by their peaks. With no `peaks`, those equal the means."""
        means = {layer: fit for (layer, pooling), fit in self.fits.items() if pooling == MEAN}
        weights = np.stack([fit.weights for fit in means.values()])
        flat = weights.reshape(len(means), -1, weights.shape[-1])
        reads = flat.any(axis=(0, 2))  # a fit that saw one class is zero, and a set has none such
        if peaks is None or not reads.any():
            self.fits |= {(layer, PEAK): fit for layer, fit in means.items()}
            return
        candidates = Directions(
            [f"candidate {n}" for n in range(reads.sum())],
            flat[:, reads],
            list(means),
            np.stack([fit.center for fit in means.values()]),
            pooling=PEAK,
            window=window,
        )
        found = np.zeros((len(self.examples), *flat.shape[:2]), np.float32)
        found[:, :, reads] = peaks(candidates)
        if not np.isfinite(found).all():
            raise UserError("Some tokens' readings are NaN or infinite.")
        by_layer = found.reshape(len(found), *weights.shape[:-1]).swapaxes(0, 1)
        for (layer, fit), own in zip(means.items(), by_layer, strict=True):
            self.fits[layer, PEAK] = fit.with_peaks(own, self.targets)

    def nested(self, places: list[Place]) -> HeldOut:
        """The scores of the whole procedure, in which each fold makes its own choice."""
        return choose([self.fits[x].held for x in places], [_bonus(x) for x in places])

    def best(self, places: list[Place]) -> Place:
        """The same choice, made on all the examples."""
        return max(places, key=lambda x: merit(self.fits[x].held.tested, self.targets) + _bonus(x))

    def arrays(self, layers: list[int], pooling: str, primary: int) -> dict[str, Any]:
        rows = [self.fits[layer, pooling].arrays(self.targets) for layer in layers]
        if not rows[layers.index(primary)]["directions"].any(1).all():
            raise UserError("The classes have the very same states, so there is nothing to fit.")
        return {name: np.array([row[name] for row in rows], np.float32) for name in rows[0]}

    def threshold(self, place: Place, fpr: float) -> tuple[np.ndarray | None, str]:
        columns = zip(_logits(self.fits[place].held, self.targets).T, ~self.targets.T, strict=True)
        negatives = [(logits[own], self.examples.groups[own]) for logits, own in columns]
        return set_threshold(negatives, fpr, "held-out negatives")


def _bonus(place: Place) -> float:
    """PEAK wins a tie, since only it finds a short event in a long text, and can stop a reply."""
    return 2 * TIE * (place[1] == PEAK)


def _logits(held: HeldOut, targets: np.ndarray) -> np.ndarray:
    slope, intercept = to_logits(held.tested, targets)
    return slope * held.tested + intercept
