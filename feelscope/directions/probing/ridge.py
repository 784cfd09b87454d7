"""Ridge regression for many fits and penalties at once, by conjugate gradients.

Each fit is a column, so a step reads the features twice for all of them. Systems that differ only
in their penalty have parallel residuals, so further penalties need no further products
(Jegerlehner, "Krylov space solvers for shifted linear systems", 1996).
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from feelscope.engine.products import product

# These are set against the mean squared error, on features with a variance of about 1.
PENALTIES = (1000.0, 100.0, 10.0, 1.0, 0.1, 0.01)
# The weakest penalties may be cut short at this step, which only regularises them more.
STEPS = 30
TOLERANCE = 1e-3  # of the first residual
NEGLIGIBLE = 1e-10  # smaller shares are made zero, since denormal numbers are slow


class Features(NamedTuple):
    """A dense or sparse matrix, laid out both ways, since each product is fastest along rows."""

    rows: Tensor  # [example, feature]
    columns: Tensor  # [feature, example]

    @classmethod
    def dense(cls, rows: Tensor) -> "Features":
        return cls(rows, rows.T.contiguous())

    def scores(self, weights: Tensor) -> Tensor:
        """The scores [example, column] of `weights` [feature, column]."""
        return _times(self.rows, weights)

    def covariances(self, values: Tensor, seen: Tensor) -> Tensor:
        """Each feature's covariance with each column of `values`, over the examples it has `seen`.

        Both are [example, column]. Centring the values here gives each fit its own intercept.
        """
        count = seen.sum(0).clamp(min=1)
        centred = values - (values * seen).sum(0) / count
        return _times(self.columns, centred * seen / count)


def ridge(
    features: Features, targets: Tensor, seen: Tensor, penalties: Sequence[float] = PENALTIES
) -> Tensor:
    """The weights [penalty, feature, column] that predict `targets` [example, column]."""
    least = min(penalties)
    residual = features.covariances(targets, seen)
    search, size = residual.clone(), residual.square().sum(0)
    enough = TOLERANCE**2 * size
    shifts = residual.new_tensor(penalties)[:, None, None] - least
    searches = residual.repeat(len(penalties), 1, 1)
    weights = torch.zeros_like(searches)
    # Each penalty's residual is `share` times the least one's, and `ratio` is that share's change.
    share = ratio = torch.ones_like(searches[:, :1])
    carried = torch.zeros_like(size)
    for _ in range(STEPS):
        if not (active := size > enough).any():
            break
        pushed = features.covariances(features.scores(search), seen).add_(search, alpha=least)
        step = torch.where(active, size / (search * pushed).sum(0), 0)
        ratio = 1 / (1 + step * (shifts + carried * (1 - ratio)))
        weights.addcmul_(searches, step * ratio)
        residual.addcmul_(pushed, -step)
        before, size = size, residual.square().sum(0)
        kept = torch.where(active, size / before, 0)
        carried = torch.where(active, kept / step, 0)
        share = torch.where(share > NEGLIGIBLE, share * ratio, 0)
        search.mul_(kept).add_(residual)
        searches.mul_(kept * ratio**2 * (share > 0)).addcmul_(residual, share)
    return weights


def _times(matrix: Tensor, columns: Tensor) -> Tensor:
    return product(matrix, columns) if matrix.layout == torch.strided else matrix @ columns
