"""Fitting every layer and pooling, and choosing among them inside the folds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from feelscope.directions.probing.choosing import TIE, HeldOut, choose, fit_folds, merit
from feelscope.directions.probing.examples import Examples, Splits
from feelscope.directions.probing.layers import LayerFit, Standardised
from feelscope.directions.probing.measures import means, to_logits
from feelscope.directions.probing.threshold import set_threshold
from feelscope.engine.directions import Directions
from feelscope.engine.pooling import LAST, MEAN, PEAK
from feelscope.errors import UserError
from feelscope.progress import progress

States = Callable[[int, str], np.ndarray]  # a layer and MEAN or LAST, to [example, hidden]
Peaks = Callable[[Directions], np.ndarray]  # candidates, to their PEAK readings [example, layer, K]
Place = tuple[int, str]  # a layer and a pooling


class Search:
    """The fits at each layer and pooling."""

    def __init__(self, examples: Examples, states: States, seed: int, device: torch.device) -> None:
        self.examples, self.targets = examples, examples.targets
        self.splits = Splits(examples, seed)
        self._states, self._seed, self.device = states, seed, device
        self.fits: dict[Place, LayerFit] = {}
        self._plain: dict[Place, HeldOut] = {}  # the mean difference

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
        self._plain[place] = fit_folds(states.features, self.targets, self.splits, solver)[0]

    def add_peaks(self, peaks: Peaks | None, window: int) -> None:
        """Judge the fits on means by their peaks. With no `peaks`, those equal the means."""
        fitted = {layer: fit for (layer, pooling), fit in self.fits.items() if pooling == MEAN}
        weights = np.stack([fit.weights for fit in fitted.values()])
        flat = weights.reshape(len(fitted), -1, weights.shape[-1])
        reads = flat.any(axis=(0, 2))  # a fit that saw one class is zero, and a set has none such
        if peaks is None or not reads.any():
            self.fits |= {(layer, PEAK): fit for layer, fit in fitted.items()}
            return
        candidates = Directions(
            [f"candidate {n}" for n in range(reads.sum())],
            flat[:, reads],
            list(fitted),
            np.stack([fit.center for fit in fitted.values()]),
            pooling=PEAK,
            window=window,
        )
        found = np.zeros((len(self.examples), *flat.shape[:2]), np.float32)
        found[:, :, reads] = peaks(candidates)
        if not np.isfinite(found).all():
            raise UserError("Some tokens' readings are NaN or infinite.")
        by_layer = found.reshape(len(found), *weights.shape[:-1]).swapaxes(0, 1)
        for (layer, fit), own in zip(fitted.items(), by_layer, strict=True):
            self.fits[layer, PEAK] = fit.with_peaks(own, self.targets)

    def nested(self, places: list[Place]) -> HeldOut:
        """The scores of the whole procedure, in which each fold makes its own choice."""
        return choose([self.fits[x].held for x in places], [_bonus(x) for x in places])

    def best(self, places: list[Place]) -> Place:
        """The same choice, made on all the examples."""
        return max(places, key=lambda x: merit(self.fits[x].held.tested, self.targets) + _bonus(x))

    def nested_mean_difference(self, layers: list[int]) -> tuple[HeldOut, int, str]:
        """The same procedure for the mean difference, and the layer and pooling that it chooses."""
        own = {place: held for place, held in self._plain.items() if place[0] in layers}
        best = max(own, key=lambda place: merit(own[place].tested, self.targets))
        return choose(list(own.values())), *best

    def directions(self, places: list[Place], fpr: float) -> tuple[Directions, str]:
        """A set that scores at the best of the `places`, and a note on its threshold."""
        primary, pooling = self.best(places)
        layers = sorted({layer for layer, _ in places})
        rows = [self.fits[layer, pooling].arrays(self.targets) for layer in layers]
        if not rows[layers.index(primary)]["directions"].any(1).all():
            raise UserError("The classes have the very same states, so there is nothing to fit.")
        arrays: dict[str, Any] = {x: np.array([row[x] for row in rows], "f4") for x in rows[0]}
        negatives = self._negatives(self.fits[primary, pooling].held, self.nested(places))
        arrays["threshold"], note = set_threshold(negatives, fpr, "held-out negatives")
        found = Directions(
            self.examples.names, layers=layers, primary_layer=primary, pooling=pooling, **arrays
        )
        return found, note

    def _negatives(self, chosen: HeldOut, nested: HeldOut) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each direction, the held-out negatives' logits and their groups.

        The chosen layer won partly because these scored low by luck. The nested scores had no such
        luck, so the negatives are raised to their mean.
        """
        luck = means(nested.tested - chosen.tested, self.targets)[0].clip(min=0)
        slope, intercept = to_logits(chosen.tested, self.targets)
        columns = zip((slope * (chosen.tested + luck) + intercept).T, ~self.targets.T, strict=True)
        return [(logits[own], self.examples.groups[own]) for logits, own in columns]


def _bonus(place: Place) -> float:
    """PEAK wins a tie, since only it finds a short event in a long text, and can stop a reply."""
    return 2 * TIE * (place[1] == PEAK)
