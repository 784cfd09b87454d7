import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from feelscope.engine.forest import make_packs

# Ids of several bytes, and few of them, so that prefixes are often shared.
sequences = st.lists(st.lists(st.sampled_from([1, 256, 70_000]), max_size=12), max_size=12)


@given(sequences, st.integers(1, 40))
def test_each_token_sees_its_own_prefix_and_nothing_else(sequences, budget):
    packs = make_packs(sequences, budget)
    placed = sorted(number for pack in packs for number in pack.paths)
    assert placed == [number for number, ids in enumerate(sequences) if ids]
    for pack in packs:
        rows = np.arange(len(pack))
        for number, path in pack.paths.items():
            assert pack.tokens[path].tolist() == sequences[number]
            for depth, row in enumerate(path):
                assert pack.depth[row] == depth
                assert rows[(rows <= row) & (row < pack.end)].tolist() == path[: depth + 1].tolist()


@given(sequences)
def test_each_distinct_prefix_is_computed_once(sequences):
    prefixes = {tuple(ids[: n + 1]) for ids in sequences for n in range(len(ids))}
    assert sum(map(len, make_packs(sequences, 1000))) == len(prefixes)


@given(sequences, st.integers(1, 40))
def test_only_a_long_sequence_stretches_a_pack(sequences, budget):
    for pack in make_packs(sequences, budget):
        assert len(pack) <= max(budget, pack.depth.max() + 1 + budget // 4)


def test_packs_are_cut_between_conversations_not_inside_them():
    conversations = [[0, n, *range(38)] for n in range(1, 4)]
    turns = [[*ids[:stop], 99] for ids in conversations for stop in (10, 20, 30, 40)]
    sizes = [len(pack) for pack in make_packs(turns, 70)]
    assert sizes == [44, 44, 44]


def test_a_sequence_over_the_budget_keeps_its_short_branches():
    trunk = list(range(100))
    (pack,) = make_packs([trunk[:50], trunk, *([*trunk, 200 + n] for n in range(8))], 40)
    assert len(pack) == 108


def test_a_pack_outgrows_enough_only_to_keep_a_tree_whole():
    """Two conversations that open alike, with each reply once more as a short branch."""
    trunks = [[0, 0, n, *range(77)] for n in (1, 2)]
    turns = [[*ids[:stop], *[99] * 20] for ids in trunks for stop in (20, 40, 60, 80)]
    assert [len(pack) for pack in make_packs(turns, 400, enough=100)] == [160, 160]
    assert max(map(len, make_packs(turns, 100, enough=400))) <= 125
