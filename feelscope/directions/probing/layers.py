"""Fitting one layer's states, and turning the folds' fits into one direction for each class."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from feelscope.directions.labels import NULL_STEERING
from feelscope.directions.methods import deviations
from feelscope.directions.probing.choosing import HeldOut, fit_folds
from feelscope.directions.probing.examples import Splits
from feelscope.directions.probing.measures import to_logits
from feelscope.directions.probing.ridge import Features, ridge
from feelscope.errors import UserError

ROUNDING = 1e-4  # a deviation below this share of a coordinate's mean is not scaled up further
ROWS = 256  # squared at a time, which spares a copy of the states
NULL_PROBES = 100
NULL_PENALTY = 1.0


class Standardised:
    """One layer's states, with each coordinate centred and scaled. That takes no label."""

    def __init__(self, states: np.ndarray, device: torch.device, what: str) -> None:
        rows = torch.tensor(states, dtype=torch.float32, device=device)
        first = rows[0].clone()  # taking this away first leaves a constant exactly zero
        mean = rows.sub_(first).mean(0)
        if not mean.isfinite().all():
            count = int((~np.isfinite(states)).any(1).sum())
            raise UserError(f"{what} are NaN or infinite in {count:,} of the examples.")
        center, squares = first + mean, (x.square().sum(0) for x in rows.sub_(mean).split(ROWS))
        variance = torch.stack(list(squares)).sum(0) / len(rows)
        spread = deviations(variance.maximum((ROUNDING * center) ** 2))
        self.features = Features.dense(rows.div_(spread))
        self.center, self.spread = center.cpu().numpy(), spread.cpu().numpy()

    def mean_differences(self, targets: np.ndarray) -> np.ndarray:
        """For each column of `targets`, the positives' mean state less the negatives'."""
        wanted = self._tensor(targets)
        found = self.features.covariances(wanted, torch.ones_like(wanted)).T.cpu().numpy()
        return (found * self.spread / targets.var(0)[:, None]).astype(np.float32)

    def by_mean_difference(self, features: Features, targets: Tensor, seen: Tensor) -> Tensor:
        """A `Solver` whose weights are the plain mean difference of the unscaled states."""
        scale = self._tensor(self.spread / self.spread.max())[:, None]
        return (features.covariances(targets, seen) * scale**2)[None]

    def null(self, targets: np.ndarray, seed: int) -> np.ndarray:
        """Unit directions [S, hidden] that are fitted to shuffled labels."""
        wanted = self._tensor(shuffles(targets, NULL_PROBES, seed))
        weights = ridge(self.features, wanted, torch.ones_like(wanted), [NULL_PENALTY])[0]
        weights = weights / deviations(self.features.scores(weights).var(0, correction=0))
        return weights.T.cpu().numpy() / self.spread

    def _tensor(self, array: np.ndarray) -> Tensor:
        return self.features.rows.new_tensor(array)


@dataclass(frozen=True)
class LayerFit:
    """The fits at one layer and pooling. A raw score is `weights` · (state − `center`)."""

    held: HeldOut
    weights: np.ndarray  # [part, fold, K, hidden]
    center: np.ndarray
    spread: np.ndarray
    steering: np.ndarray  # [K, hidden]
    null_steering: np.ndarray

    @classmethod
    def of(cls, states: Standardised, targets: np.ndarray, splits: Splits, seed: int) -> "LayerFit":
        held, weights = fit_folds(states.features, targets, splits)
        both = states.mean_differences(np.hstack([targets, shuffles(targets, NULL_STEERING, seed)]))
        steering, null = np.split(both, [targets.shape[1]])
        return cls(held, weights / states.spread, states.center, states.spread, steering, null)

    def with_peaks(self, peaks: np.ndarray, targets: np.ndarray) -> "LayerFit":
        """The same fits, judged by their raw `peaks` [example, part, fold, K]."""
        splits = self.held.splits
        raw = peaks[np.arange(len(peaks)), :, splits.fold].swapaxes(0, 1)
        return replace(self, held=HeldOut.of(raw, splits, targets))

    def arrays(self, targets: np.ndarray) -> dict[str, np.ndarray]:
        """This layer's row of each array of a set of directions.

        The probe is the mean of the folds' probes, and no new fit. Its scores then scatter no more
        than theirs, so a threshold that is set on their held-out scores holds for it too.
        """
        held, folds = self.held, np.arange(self.held.splits.folds)
        direction = (self.weights[folds, folds] / held.scale[folds, :, None]).mean(0)
        slope, intercept = to_logits(held.tested, targets)
        reads = (direction.any(1) & self.steering.any(1))[:, None]
        return {
            "directions": direction * reads,
            "center": self.center,
            "spread": self.spread,
            "steering": self.steering * reads,
            "null_steering": self.null_steering,
            "slope": slope,
            "intercept": intercept - slope * (held.offset / held.scale)[folds].mean(0),
        }


def shuffles(targets: np.ndarray, count: int, seed: int) -> np.ndarray:
    """`count` columns of shuffled labels, taken from each class in turn."""
    columns = targets[:, np.arange(count) % targets.shape[1]]
    return np.random.default_rng(seed).permuted(columns, axis=0)
