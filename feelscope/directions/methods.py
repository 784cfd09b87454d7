"""Turning a feeling's vector into a direction that reads it. All in float64."""

import torch
from torch import Tensor

SHRINKAGE = 0.5
REMOVED_VARIANCE = 0.5
# Below this share of a coordinate's raw second moment, a variance is float32's rounding.
ROUNDING = 1e-4


def whiten(vectors: Tensor, covariance: Tensor, second_moment: Tensor) -> Tensor:
    """Solve against a covariance shrunk halfway to its diagonal."""
    scale = deviations(covariance.diagonal().maximum(ROUNDING * second_moment))
    shrunk = (covariance / scale / scale[:, None]).mul_(1 - SHRINKAGE).fill_diagonal_(1)
    return torch.linalg.solve(shrunk, (vectors / scale).T).T / scale


def by_variance(vectors: Tensor, covariance: Tensor, second_moment: Tensor) -> Tensor:
    """Divide each coordinate by its variance."""
    return vectors / deviations(covariance.diagonal().maximum(ROUNDING * second_moment)) ** 2


def remove_components(vectors: Tensor, covariance: Tensor) -> Tensor:
    """Drop the fewest standardised principal components that hold half of the variance."""
    scale = deviations(covariance.diagonal())
    variances, components = torch.linalg.eigh(covariance / scale / scale[:, None])  # ascending
    kept = variances.cumsum(dim=0) <= (1 - REMOVED_VARIANCE) * variances.sum()
    top, standardised = components[:, ~kept], vectors / scale
    return (standardised - standardised @ top @ top.T) / scale


def unit_variance(directions: Tensor, covariance: Tensor) -> Tensor:
    """Scale each direction so that states of this covariance read with a deviation of 1."""
    return directions / deviations((directions @ covariance * directions).sum(dim=1))[:, None]


def deviations(variances: Tensor) -> Tensor:
    """Standard deviations to divide by: 1 for whatever never varies."""
    return torch.where(variances > 0, variances.sqrt(), 1.0)
