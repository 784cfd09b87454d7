"""The gap to a reference, on simulated readings whose true gap is known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from feelscope.analysis.statistics import designs
from feelscope.analysis.statistics.floor import DEFAULT_TEST, layers_to_test, measure_floor
from feelscope.analysis.statistics.jackknife import Unanswerable
from support.simulate import ARMS, World

LAYERS = 12
TESTED = layers_to_test(LAYERS)
WORLD = World(0, layers=1, shuffled=1)
ROWS = WORLD.branch_rows(8, arms=ARMS[:2])
BRANCHES = WORLD.observations(ROWS, branches=True)


def floor(seed, gap, *, sign=1, wanted=TESTED, shared=0.3, wording=0.04, noise=0.03, doubt=0.0):
    """Both models understand a rejection, by `shared`, and each takes a wording in its own way."""
    rng, message = np.random.default_rng(seed), ROWS.number + 12 * (ROWS.arm == "neutral")
    understood = shared * ROWS.rejected + rng.normal(0, 0.2, 24)[message]

    def read(added):
        own = rng.normal(0, wording, 24)[message] + rng.normal(0, 0.5, 8)[ROWS.conversation]
        planted = np.outer(ROWS.rejected, np.zeros(LAYERS) + added)
        return (understood + own)[:, None] + planted + rng.normal(0, noise, planted.shape)

    rows = replace(BRANCHES, profile=np.hstack([read(gap), read(0)]))
    off = np.random.default_rng([seed, 1]).normal(1, doubt / 2, 2)  # a margin is two deviations
    rows = replace(rows, profile=rows.profile / off.repeat(LAYERS))
    design = designs.what_if(rows[rows.arm == "rejection"], rows[rows.arm == "neutral"])
    return measure_floor(
        design, list(range(LAYERS)), np.full((2, LAYERS), doubt), wanted, sign, DEFAULT_TEST
    )


@pytest.mark.parametrize(("depth", "layers"), [(30, (15, 20)), (62, (31, 41)), (4, (2, 2))])
def test_the_layers_from_half_to_two_thirds_are_tested(depth, layers):
    assert (layers_to_test(depth)[0], layers_to_test(depth)[-1]) == layers


def test_a_planted_gap_is_found_at_its_size_and_at_its_layers():
    found = floor(2, 0.2 * (np.arange(LAYERS) >= 6))
    assert found.exceeded and found.estimate == pytest.approx(0.2, abs=0.06)
    assert (found.p_adjusted < 0.05).tolist() == [False] * 6 + [True] * 6
    assert found.own.estimate - found.reference.estimate == pytest.approx(found.gap.estimate)


def test_with_wordings_as_the_only_noise_the_interval_is_near_that_of_a_t_test():
    found = floor(1, 0.1, noise=0)
    rng = np.random.default_rng(1)  # draws what `floor` drew
    rng.normal(size=24)
    own = rng.normal(0, 0.04, 24)
    rng.normal(size=8 + len(ROWS.arm) * LAYERS)
    gaps = own - rng.normal(0, 0.04, 24)
    want = stats.ttest_ind(gaps[:12] + 0.1, gaps[12:]).confidence_interval()
    assert (found.low, found.high) == pytest.approx(want, abs=0.004)


def test_a_gap_outside_the_tested_layers_does_not_count():
    assert not floor(0, 0.5 * (np.arange(LAYERS) > TESTED[-1])).exceeded
    with pytest.raises(Unanswerable, match="no layer under test"):
        floor(0, 0, wanted=[99])


@pytest.mark.parametrize(("gap", "sign"), [(0.2, 1), (-0.2, -1)])
def test_only_a_gap_of_the_expected_sign_counts(gap, sign):
    assert floor(0, gap, sign=sign, shared=gap).exceeded
    assert not floor(0, gap, sign=-sign, shared=gap).exceeded


def test_a_gap_from_the_reference_falling_further_does_not_count():
    found = floor(0, 0.2, shared=-0.6)
    assert found.low > 0.1 and not found.exceeded


def test_of_200_studies_with_no_hidden_state_at_most_5_percent_find_one():
    """By the reading alone, and even where the units are off."""
    nothing = [floor(seed, 0, doubt=0.2) for seed in range(200)]
    found = sum(x.exceeded for x in nothing)
    by_layer = sum(floor(seed, 0).p_adjusted.min() < 0.05 for seed in range(200))
    unfloored = sum(x.own.low[TESTED[0]] > 0 for x in nothing)
    print(f"Of 200: {found} exceed, {by_layer} at some layer, {unfloored} rise with no floor")
    assert found <= 10 and unfloored > 150
    assert by_layer <= 15  # a true rate of 5% stays within this 19 times in 20
