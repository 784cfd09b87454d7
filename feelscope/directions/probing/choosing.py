"""Choosing a penalty, a layer or a pooling inside the folds, so that no choice judges itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from feelscope.directions.probing.examples import Splits
from feelscope.directions.probing.measures import Ranking, outranked, to_logits, within
from feelscope.directions.probing.ridge import Features, ridge

# AUROCs that differ by less than this are a tie, which the wider gap between the classes breaks.
TIE = 0.001

# From the features, and the targets and the examples seen by each column, to the weights
# [candidate, feature, column].
Solver = Callable[[Features, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class HeldOut:
    """The scores of one way of fitting, while each part of the `Splits` is held out.

    A part's scores have a mean of 0 and a deviation of 1, which takes no label. So folds that chose
    different layers or penalties can be ranked together.
    """

    splits: Splits
    scores: np.ndarray  # [part, example, K]
    offset: np.ndarray  # [part, K]: the raw scores are offset + scale × scores
    scale: np.ndarray
    merit: np.ndarray  # [part], on the examples outside it

    @classmethod
    def of(cls, raw: np.ndarray, splits: Splits, targets: np.ndarray) -> "HeldOut":
        offset, scale = raw.mean(1, dtype=np.float64), raw.std(1, dtype=np.float64)
        scale[scale == 0] = 1
        scores = ((raw - offset[:, None]) / scale[:, None]).astype(np.float32)
        inner = zip(scores, ~splits.parts, strict=True)
        return cls(
            splits, scores, offset, scale, np.array([merit(x[n], targets[n]) for x, n in inner])
        )

    @property
    def tested(self) -> np.ndarray:
        """Each example's scores [example, K], from the fit and the choice that lack its fold."""
        return self.scores[self.splits.fold, np.arange(len(self.splits.fold))]

    def ranking(self, targets: np.ndarray, groups: np.ndarray) -> Ranking:
        """How the tested scores rank. The other fits that lack an example show their noise."""
        folds, outside = self.splits.folds, ~self.splits.parts[..., None]
        jackknife = (folds - 1) * self.scores[:folds].var(0, where=outside[:folds]).mean(0)
        noise = jackknife / np.maximum(within(self.tested, targets), jackknife + 1e-12)
        return Ranking(self.tested, targets, groups, float(noise.mean()), folds)

    def logits(self, targets: np.ndarray) -> np.ndarray:
        """The tested scores as logits."""
        slope, intercept = to_logits(self.tested, targets)
        return slope * self.tested + intercept


def merit(scores: np.ndarray, targets: np.ndarray) -> float:
    """The mean AUROC of `scores` [example, K], and a little for how well they correlate."""
    aurocs = [
        outranked(np.sort(x[own]), x[~own]).mean() if 0 < own.sum() < len(own) else 0.5
        for x, own in zip(scores.T, targets.T, strict=True)
    ]
    centred = targets - targets.mean(0)
    correlations = (scores * centred).mean(0) / (scores.std(0) * centred.std(0)).clip(min=1e-12)
    return float(np.mean(aurocs + TIE * correlations))


def choose(candidates: Sequence[HeldOut], bonus: Sequence[float] | None = None) -> HeldOut:
    """For each part, the candidate that does best outside it."""
    merits = np.array([x.merit for x in candidates]) + np.reshape(bonus or 0, (-1, 1))
    best = [candidates[n] for n in merits.argmax(0)]
    fields = ("scores", "offset", "scale")
    scores, offset, scale = (
        np.stack([getattr(x, name)[part] for part, x in enumerate(best)]) for name in fields
    )
    return HeldOut(best[0].splits, scores, offset, scale, merits.max(0))


def fit_folds(
    features: Features, targets: np.ndarray, splits: Splits, solver: Solver = ridge
) -> tuple[HeldOut, np.ndarray]:
    """Make every fit, and let each part choose its penalty. It gives the scores, and the chosen
    weights [part, fold, K, feature]."""
    (count, classes), fits, device = targets.shape, len(splits.seen), features.rows.device
    wanted = torch.tensor(targets, dtype=torch.float32, device=device).repeat(1, fits)
    seen = torch.tensor(splits.seen.T, dtype=torch.float32, device=device)
    weights = solver(features, wanted, seen.repeat_interleave(classes, dim=1))
    candidates = []
    for each in weights:
        raw = features.scores(each).view(count, fits, classes)
        # A fit's own intercept would tell how many positives it lacks, so all share one centre.
        raw = (raw - raw.mean(0)).cpu().numpy()[np.arange(count), splits.fit[:, splits.fold]]
        candidates.append(HeldOut.of(raw, splits, targets))
    best = np.argmax([x.merit for x in candidates], axis=0)
    by_fit = weights.unflatten(2, (fits, classes)).permute(0, 2, 3, 1).cpu().numpy()
    return choose(candidates), by_fit[best[:, None], splits.fit]
