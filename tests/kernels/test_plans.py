from bisect import bisect

import numpy as np
import pytest

from feelscope.kernels.blocks import plan_blocks, plan_rounds
from feelscope.kernels.chunks import plan_chunks
from support.kernel_checks import Forest, random_forests


@pytest.mark.parametrize(("rows", "step"), [(2, 2), (4, 2), (8, 2), (8, 8), (16, 4)])
def test_blocks_visit_exactly_what_is_visible_and_mask_only_what_needs_it(rows, step):
    for forest, window in random_forests(200, longest=30):
        visible = np.pad(forest.visible(window), ((0, 0), (0, -len(forest) % step)))
        plan = plan_blocks(forest.mask("cpu"), window, rows, step)
        keys, bounds = plan.keys.tolist(), plan.bounds.tolist()
        for block, start in enumerate(range(0, len(forest), rows)):
            band = visible[start : start + rows]
            tiles = band.reshape(len(band), -1, step)
            some, every = tiles.any(axis=(0, 2)), tiles.all(axis=(0, 2))
            first, middle, last = bounds[2 * block : 2 * block + 3]
            assert keys[middle:last] == np.flatnonzero(every).tolist()
            assert keys[first:middle] == np.flatnonzero(some & ~every).tolist() != []
        assert len(keys) == bounds[-1] + 1


@pytest.mark.parametrize("whole_runs", [False, True])
@pytest.mark.parametrize("size", [7, 64, 100])
def test_chunks_cover_exactly_what_is_visible(size, whole_runs):
    for forest, window in random_forests(100, longest=120):
        covered = np.zeros((len(forest), len(forest)), dtype=int)
        for chunk_group in plan_chunks(forest.mask("cpu"), window, size, whole_runs):
            keys = chunk_group.keys.numpy()
            for chunk in chunk_group.chunks:
                if chunk.visible is None:
                    assert whole_runs
                    visible = np.tri(len(chunk.rest), dtype=int)
                else:
                    visible = chunk.visible.numpy()
                    assert len(visible) <= 2 * size
                covered[chunk.rows, keys[chunk.common]] += 1
                covered[chunk.rows, keys[chunk.rest.numpy()]] += visible
        assert np.array_equal(covered, forest.visible(window))


def test_a_long_branch_reads_no_key_of_its_sibling():
    _, branch = plan_chunks(Forest([(0, 400), (100, 300)]).mask("cpu"), None, 128)
    assert branch.keys.tolist() == [*range(100), *range(400, 700)]
    assert [len(chunk.rest) for chunk in branch.chunks] == [128, 128, 44]


@pytest.mark.parametrize(("window", "pieces"), [(None, 1), (400, 1), (399, 4)])
def test_a_run_stays_whole_until_a_window_cuts_it(window, pieces):
    (run,) = plan_chunks(Forest([(0, 400)]).mask("cpu"), window, 128, whole_runs=True)
    assert len(run.chunks) == pieces


def test_a_mask_plans_once_for_each_window():
    mask = Forest([(0, 40)]).mask("cpu")
    plan = mask.plan(plan_blocks, 8, 16, 16)
    assert mask.plan(plan_blocks, 8, 16, 16) is plan
    assert mask.plan(plan_blocks, None, 16, 16) is not plan


@pytest.mark.parametrize("most", [1, 10, 1000])
def test_rounds_share_out_the_same_visits_within_their_limit(most):
    for forest, window in random_forests(30, longest=30):
        mask = forest.mask("cpu")
        plan, whole = plan_rounds(mask, window, 4, 2, most), plan_blocks(mask, window, 4, 2)
        assert plan.blocks.keys.tolist() == whole.keys.tolist()
        bounds = whole.bounds.tolist()
        assert [n for queries, _ in plan.rounds for n in queries] == [*range(len(bounds) // 2)]
        for queries, visits in plan.rounds:
            assert visits == range(bounds[2 * queries.start], bounds[2 * queries.stop])
            assert len(visits) <= most or len(queries) == 1
        assert plan.groups.tolist() == [bisect(bounds, visit) - 1 for visit in range(bounds[-1])]
        assert most < bounds[-1] or len(plan.rounds) == 1
