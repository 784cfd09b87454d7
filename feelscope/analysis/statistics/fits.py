"""The three estimators. Each takes readings as [row, column] and fits every column at once."""

import numpy as np

from feelscope.analysis.statistics.jackknife import Fit, Unanswerable, group_sums, numbered

FOLDS = 10
# What is left of a variable counts as rounding once it is this small a part of its sum of squares.
ROUNDING = 1e-12


def coefficient(readings: np.ndarray, cause: np.ndarray, covariates: np.ndarray) -> Fit:
    """The least-squares change in the reading per unit of `cause`, given the covariates."""
    basis = _basis(covariates)
    pull = _required_remainder(cause, basis)
    length = np.linalg.norm(pull)
    left = _remainder(readings, basis)
    estimate = pull @ left / length**2
    basis = np.column_stack([basis, pull / length])
    size = basis.shape[1]

    def shifts(groups: np.ndarray) -> np.ndarray:
        # Refitting without a group has a closed form. The small ridge is for a covariate that is
        # seen in that group alone, and so cannot be fitted without it.
        products = (basis[:, :, None] * basis[:, None, :]).reshape(len(basis), -1)
        rest = np.eye(size) * (1 + 1e-9) - group_sums(products, groups).reshape(-1, size, size)
        weights = (basis * np.linalg.solve(rest, np.eye(size)[-1])[groups]).sum(1)
        errors = left - pull[:, None] * estimate
        return -group_sums(weights[:, None] * errors, groups) / length

    return Fit(estimate, shifts, pull)


def partial_correlation(readings: np.ndarray, other: np.ndarray, covariates: np.ndarray) -> Fit:
    """The correlation of the readings with `other`, once the covariates are taken out of both."""
    basis = _basis(covariates)
    pull = _required_remainder(other, basis)
    x, y = _remainder(readings, basis), pull[:, None]
    terms = (x * y, x * x, y * y)
    estimate = _fisher_z(*(term.sum(0) for term in terms))
    # The covariates are not refitted, and what they leave is a little too small.
    inflation = np.sqrt(len(x) / (len(x) - basis.shape[1]))

    def shifts(groups: np.ndarray) -> np.ndarray:
        without = _fisher_z(*(term.sum(0) - group_sums(term, groups) for term in terms))
        return (without - estimate) * inflation

    return Fit(estimate, shifts, pull, np.tanh)


def held_out_gain(
    readings: np.ndarray, target: np.ndarray, covariates: np.ndarray, conversations: np.ndarray
) -> Fit:
    """How much more of the target's variance a reading predicts, in unseen conversations."""
    folds = numbered(conversations) % FOLDS
    both = np.column_stack([target, readings])
    gains = np.empty_like(readings)
    for fold in np.unique(folds):
        seen = folds != fold
        left = both - covariates @ np.linalg.lstsq(covariates[seen], both[seen], rcond=1e-9)[0]
        y, x = left[:, :1], left[:, 1:]
        slope = (x * y)[seen].sum(0) / np.maximum((x * x)[seen].sum(0), np.finfo(float).tiny)
        gains[~seen] = (y**2 - (y - slope * x) ** 2)[~seen] / target.var()
    estimate = gains.mean(0)

    def shifts(groups: np.ndarray) -> np.ndarray:
        return -group_sums(gains - estimate, groups) / (len(gains) - np.bincount(groups))[:, None]

    return Fit(estimate, shifts, target - target.mean())


def _basis(covariates: np.ndarray) -> np.ndarray:
    """Orthonormal columns that span the covariates, however redundant those are."""
    columns, strengths, _ = np.linalg.svd(covariates, full_matrices=False)
    return columns[:, strengths > 1e-9 * strengths[0]]


def _remainder(values: np.ndarray, basis: np.ndarray) -> np.ndarray:
    left = values - basis @ (basis.T @ values)
    return left * ((left**2).sum(0) > ROUNDING * (values**2).sum(0))


def _required_remainder(values: np.ndarray, basis: np.ndarray) -> np.ndarray:
    if len(values) < 2 * basis.shape[1]:
        raise Unanswerable(f"{len(values)} replies are too few for {basis.shape[1]} covariates")
    left = _remainder(values, basis)
    if not left.any():
        raise Unanswerable("nothing is left to compare once the covariates are held equal")
    return left


def _fisher_z(xy: np.ndarray, xx: np.ndarray, yy: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.arctanh(np.clip(xy / np.sqrt(xx * yy), -1 + 1e-12, 1 - 1e-12))
