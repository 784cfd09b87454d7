"""The numerics of probes, on planted states and against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import ndtr
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score, roc_curve

from feelscope.directions.probing.baselines import words_alone
from feelscope.directions.probing.choosing import fit_folds
from feelscope.directions.probing.examples import Context, Examples, Splits
from feelscope.directions.probing.measures import Ranking
from feelscope.directions.probing.ridge import PENALTIES, Features, ridge
from feelscope.directions.probing.threshold import set_threshold
from feelscope.directions.probing.training import train_probe
from feelscope.engine.directions import Directions
from feelscope.engine.pooling import LAST, MEAN, PEAK, pool
from feelscope.engine.steering import make_intervention
from feelscope.errors import UserError
from support.planted_states import World

CPU = torch.device("cpu")


def plain(labels, groups=None, length=5, **options):
    texts = options.pop("texts", ["the same"] * len(labels))
    return Examples(labels, groups, texts, [length] * len(labels), **options)


def row(trained, method):
    rows = trained.table[trained.table.method == method]
    (found,) = (rows[rows.chosen] if method == "probe" else rows).itertuples()
    return found


@pytest.fixture(scope="module")
def planted():
    return World(layers=3).train(0, fpr=0.05)


@pytest.mark.parametrize(("count", "width"), [(80, 12), (20, 60)])
def test_every_fit_and_penalty_agrees_with_scikit_learn(count, width):
    random = np.random.default_rng(0)
    states = random.normal(size=(count, width)) + random.normal(size=(count, 1)) + 2
    targets, seen = random.random((2, count, 3)) < np.reshape([0.3, 0.7], (2, 1, 1))
    rows, *others = (torch.tensor(x, dtype=torch.float32) for x in (states, targets, seen))
    for penalty, weights in zip(PENALTIES, ridge(Features.dense(rows), *others), strict=True):
        for ours, wanted, own in zip(weights.T.numpy(), targets.T, seen.T, strict=True):
            theirs = Ridge(penalty * own.sum()).fit(states[own], wanted[own]).coef_
            assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs)


def test_auroc_and_recall_agree_with_scikit_learn():
    random = np.random.default_rng(0)
    targets = random.random((400, 1)) < 0.3
    scores = (random.normal(size=targets.shape) + targets).round(1)  # with ties
    ranking = Ranking(scores, targets, np.arange(400))
    false, true, _ = roc_curve(targets, scores, drop_intermediate=False)
    assert ranking.auroc().value == pytest.approx(roc_auc_score(targets, scores))
    assert ranking.recall(0.05).value == pytest.approx(true[false <= 0.05].max())


def test_copies_within_a_group_do_not_narrow_the_interval():
    targets = np.arange(60)[:, None] % 2 == 1
    scores = np.random.default_rng(0).normal(size=targets.shape) + targets
    given = scores, targets, np.arange(60)
    copied = Ranking(*(x.repeat(10, axis=0) for x in given))
    assert copied.auroc() == pytest.approx(Ranking(*given).auroc(), abs=0.01)


def test_a_folds_labels_have_no_say_in_its_scores():
    examples, states = World().draw(0)
    splits, features = Splits(examples, 0), Features.dense(torch.tensor(states[-1]).float())
    own = splits.fold == 0
    assert not set(examples.groups[own]) & set(examples.groups[~own])
    before, after = (
        fit_folds(features, x, splits)[0].tested
        for x in (examples.targets, examples.targets ^ own[:, None])
    )
    assert after[own] == pytest.approx(before[own], abs=1e-4)
    assert after[~own] != pytest.approx(before[~own], abs=0.1)


def test_a_planted_effect_is_found_at_its_layer(planted):
    methods = ["probe"] * 3 + ["words", "length", "layer 0", "mean difference", "shuffled"]
    assert planted.table.method.tolist() == methods
    assert planted.table.layer[planted.table.chosen].tolist() == [2]
    probe, truth = row(planted, "probe"), World(layers=3).truth(planted.directions)
    assert 0.7 < probe.low < truth["auroc"] < probe.high
    assert probe.recall_low < truth["recall"] < probe.recall_high
    assert 0.01 < truth["fpr"] < 0.08
    assert all(row(planted, x).low < 0.5 for x in ("words", "length", "layer 0", "shuffled"))
    assert row(planted, "mean difference").low > 0.7
    assert planted.beats_words and planted.sentence.startswith("The probe beats the words")


def test_the_probe_is_a_set_that_reads_and_steers(planted, tmp_path):
    planted.directions.save(tmp_path / "probe")
    probe, (examples, states) = Directions.load(tmp_path / "probe"), World(layers=3).draw(0)
    (direction,), center = probe.at(2)
    readings, positive = (states[2] - center) @ direction, examples.targets[:, 0]
    assert readings.mean() == pytest.approx(0, abs=1e-4)
    assert readings.std() == pytest.approx(1, abs=0.1)
    assert ((states[2] - center) @ probe.null.T).std(0) == pytest.approx(1, abs=1e-3)
    difference = states[2, positive].mean(0) - states[2, ~positive].mean(0)
    assert probe.steering[2, 0] == pytest.approx(difference, abs=1e-4)
    assert make_intervention("add", probe, "shuffled-1:label", 2, 1.0).vector.any()
    # The planted classes are 1.5 apart, so the true logit is 1.5 × the coordinate − 1.125.
    logits = probe.logits(readings[:, None], 2)[:, 0]
    assert np.abs(logits - (1.5 * states[2, :, 0] - 1.125)).mean() < 0.6


def test_the_units_of_the_states_change_nothing(planted):
    examples, states = World(layers=3).draw(0)
    states = (states + 50) * np.geomspace(0.01, 1e4, states.shape[-1])
    moved = train_probe(examples, lambda layer, _: states[layer], range(3), poolings=[MEAN])
    assert moved.scores == pytest.approx(planted.scores, abs=0.01)


def test_many_layers_of_noise_do_not_flatter():
    trained = World(groups=20, size=3, layers=30, effect=0).train(0)
    probe = row(trained, "probe")
    assert probe.layer_auroc > 0.6 > probe.auroc and not trained.found


@pytest.mark.parametrize("label", ["length", "middling length"])
def test_a_label_that_follows_length_is_not_found(label):
    trained = World(label=label, effect=0, layers=1).train(0)
    assert row(trained, "probe").low > 0.75 and not trained.found and not trained.beats_words
    assert "not shown to read more than length" in trained.sentence


def test_a_label_that_follows_the_group_is_not_found():
    world = World(label="group", effect=0, groups=12, size=10, alike=0.9, layers=1)
    assert "not shown to beat chance" in world.train(0).sentence
    examples, (states,) = world.draw(0)
    assert train_probe(plain(examples.classes), lambda *_: states, [0]).found  # with no groups


@pytest.mark.parametrize(
    ("negative", "positive"), [("so good", "so 😭"), ("a not b", "b not a"), ("我很好", "我很累")]
)
def test_the_words_read_marks_order_and_unspaced_text(negative, positive):
    examples = plain(
        [0, 1] * 10, texts=[f"{x}{n}" for n in "一二三四五六七八九十" for x in (negative, positive)]
    )
    held = words_alone(examples, Splits(examples, 0), CPU)
    assert roc_auc_score(examples.targets, held.tested) == 1


def test_a_probe_does_not_beat_a_prompt_that_gives_the_label_away():
    examples, states = World(layers=1).draw(0)
    prompts = [Context(["Be honest.", "Lie."][x]) for x in examples.classes]
    trained = train_probe(plain(examples.classes, contexts=prompts), lambda *_: states[0], [0])
    assert trained.found and "does worse than the words" in trained.sentence


def tokens_with_events(random, labels, length):
    tokens = random.normal(size=(len(labels), length, 8)).astype("f4")
    for text, start in zip(np.flatnonzero(labels), random.permutation(length - 10), strict=False):
        tokens[text, start : start + 10, 0] += 4
    return tokens


def train_on_tokens(labels, tokens, **options):
    def peaks(found):
        readings = (tokens - found.center[0]) @ found.directions[0].T
        return pool(readings.swapaxes(0, 1), PEAK, found.window)[0][:, None]

    def states(_, pooling):
        return pool(tokens.swapaxes(0, 1), pooling)[0]

    return train_probe(plain(labels, length=tokens.shape[1]), states, [0], peaks=peaks, **options)


def test_the_peak_is_chosen_for_short_events_and_flags_one_in_8000_tokens():
    random, labels = np.random.default_rng(0), np.arange(300) % 2
    trained = train_on_tokens(labels, tokens_with_events(random, labels, 300), fpr=0.05)
    probe = trained.directions
    assert probe.pooling == PEAK and row(trained, "probe").auroc > 0.99

    def logits(labels, length):
        readings = (tokens_with_events(random, labels, length) - probe.center) @ probe.at(0)[0].T
        return probe.logits(pool(readings.swapaxes(0, 1), PEAK)[0], 0)

    assert 0.005 < (logits(np.zeros(1000), 300) > probe.threshold).mean() < 0.08
    threshold = trained.with_control(logits(np.zeros(40), 8000)).directions.threshold
    assert threshold > probe.threshold and (logits(np.ones(10), 8000) > threshold).all()


def test_the_last_token_is_chosen_where_it_alone_tells():
    random, labels = np.random.default_rng(0), np.arange(100) % 2
    tokens = random.normal(size=(100, 40, 8))
    tokens[:, -1, 0] += 3 * labels
    assert train_on_tokens(labels, tokens).directions.pooling == LAST


def test_short_texts_get_the_peak_with_no_pass_and_long_ones_do_not():
    labels = np.arange(40) % 2
    states = np.random.default_rng(0).normal(size=(40, 4)) + 3 * labels[:, None]
    short = train_probe(plain(labels, length=10), lambda *_: states, [0], peaks=pytest.fail)
    long = train_probe(plain(labels, length=11), lambda *_: states, [0])
    assert (short.directions.pooling, long.directions.pooling) == (PEAK, MEAN)


def test_many_classes_get_a_direction_each_and_an_accuracy():
    classes = np.arange(240) % 4
    states = np.random.default_rng(0).normal(size=(240, 10)) + 3 * np.eye(4, 10)[classes]
    labels = np.array(["sad", "calm", "glad", "angry"])[classes]
    trained = train_probe(plain(labels), lambda *_: states, [5], first_layer=None)
    assert trained.directions.names == ["angry", "calm", "glad", "sad"]
    assert trained.directions.directions[0].argmax(1).tolist() == [3, 1, 2, 0]
    best = (states[:, :4].argmax(1) == classes).mean()
    assert row(trained, "probe").accuracy == pytest.approx(best, abs=0.03)
    assert row(trained, "shuffled").accuracy < 0.35


def test_a_source_with_a_direction_of_its_own_fails_when_left_out():
    labels, sources = np.arange(320) % 2, np.repeat(["a", "b", "odd", "clean"], 80)
    labels[sources == "clean"], groups = 0, np.where(sources == "odd", -1, np.arange(320))
    states = np.random.default_rng(0).normal(size=(320, 6))
    states[np.arange(320), (sources == "odd").astype(int)] += 4 * labels
    trained = train_probe(plain(labels, groups, sources=sources), lambda *_: states, [0])
    left_out = trained.table[trained.table.method == "probe, source left out"].set_index("source")
    assert left_out.index.tolist() == ["a", "b", "odd"]
    assert left_out.auroc["a"] > 0.85 and left_out.auroc["odd"] < 0.75
    assert left_out.high["odd"] - left_out.low["odd"] > 0.2  # though it is a single group
    assert "not so of clean" in " ".join(trained.notes)


@pytest.mark.parametrize(
    ("groups", "size", "alike"), [(300, 1, 0), (60, 5, 0.5), (20, 10, 0.9), (10, 30, 0.5)]
)
def test_the_thresholds_rate_holds_in_new_groups(groups, size, alike):
    random, rates = np.random.default_rng(0), []
    for _ in range(200):
        shared = random.normal(size=groups).repeat(size)
        logits = alike**0.5 * shared + (1 - alike) ** 0.5 * random.normal(size=len(shared))
        rates.append(ndtr(-set_threshold([(logits, np.arange(groups).repeat(size))], 0.01, "")[0]))
    assert 0.006 < np.mean(rates) < 0.0125


def test_a_few_groups_that_lie_far_apart_leave_no_threshold():
    groups = np.arange(500) % 5
    logits = np.random.default_rng(0).normal(size=500)
    assert set_threshold([(logits, groups)], 0.01, "negatives")[0] is not None
    threshold, note = set_threshold([(logits + 3 * groups, groups)], 0.01, "negatives")
    assert threshold is None and "too few groups (5)" in note and "give 14 groups" in note


def test_a_control_that_is_too_small_leaves_no_threshold(planted):
    logits = np.arange(20.0)[:, None]
    assert planted.with_control(logits).directions.threshold == pytest.approx([19], abs=0.01)
    flagged = planted.scores > 1.001
    assert 0.1 < (recall := flagged[planted.targets].mean()) < 0.9
    assert f"{recall:.0%} of the held-out positives" in planted.with_control(logits - 18).notes[0]
    for given, why in [((logits[:19],), "needs 20 control"), ((logits, [0, 1] * 10), "groups (2)")]:
        trained = planted.with_control(*given)
        assert trained.directions.threshold is None and why in trained.notes[0]


def test_a_dozen_examples_give_a_probe_and_say_that_they_are_few(tmp_path):
    labels = np.arange(12) % 2
    states = np.random.default_rng(0).normal(size=(2, 12, 50)) + labels[:, None]
    states[0] = 7  # as the last token is at the first layer
    trained = train_probe(plain(labels, texts=[""] * 12), lambda layer, _: states[layer], [0, 1])
    trained.directions.save(tmp_path / "probe")
    assert trained.table.auroc[:2].tolist() == [0.5, 1]
    assert "needs 100 held-out negatives, not 6" in trained.notes[0]
    assert "only 6 groups" in trained.notes[1]


@pytest.mark.parametrize(
    ("labels", "groups", "message"),
    [
        ([], None, "No example"),
        ([True] * 8, None, "is True in all 8"),
        ([0, 1] * 4, "aaaabbbb", "only 2 groups"),
        ([1] * 4 + [0] * 4, "aaaabcde", "is 1 in only 1 of the 5 groups"),
        ([0.1, 0.2, 0.3, 0.4], None, "as with a cut"),
        ([0, 1, None, np.nan], None, "2 of the 4 examples have no label"),
        ([0, 1] * 4, "abc", "8 labels, but 3 groups"),
    ],
)
def test_examples_that_cannot_be_folded_are_refused(labels, groups, message):
    with pytest.raises(UserError, match=message):
        plain(labels, groups)


@pytest.mark.parametrize(
    ("states", "options", "message"),
    [
        (np.full((8, 2), np.nan), {}, "NaN or infinite in 8"),
        (np.ones((7, 2)), {}, "shape"),
        (np.ones((8, 2)), {}, "very same states"),
        (np.eye(8), {"fpr": 1}, "between 0 and 1"),
        (np.eye(8), {"poolings": ["max"]}, "not 'max'"),
        (np.eye(8), {"poolings": [PEAK]}, "each token's reading"),
    ],
)
def test_bad_states_and_settings_are_refused(states, options, message):
    with pytest.raises(UserError, match=message):
        train_probe(plain([0, 1] * 4, length=20), lambda *_: states, [0], **options)


@pytest.mark.slow
def test_intervals_and_thresholds_hold_over_many_trials():
    worlds = {
        "60 groups": World(),
        "more coordinates than examples": World(hidden=300, effect=2.2, groups=40),
        "8 groups": World(groups=8, size=40, alike=0.5),
        "only the group": World(label="group", groups=40, size=5, effect=0, alike=0.9),
    }
    trials = pd.DataFrame(
        {"world": name} | trial(world, seed)
        for name, world in worlds.items()
        for seed in range(1000, 1200)
    )
    rates = trials.groupby("world").mean()
    print(rates.to_string())
    assert 0.93 < rates.covered.mean() < 0.97 and rates.covered.min() >= 0.89
    assert rates.recall_covered.min() >= 0.9 and rates.fpr.between(0.003, 0.0125).all()
    assert rates.above["only the group"] < 0.05 and rates.above["60 groups"] == 1


def trial(world, seed):
    ranking, truth = world.trial(seed, fpr=0.01)
    auroc, recall = ranking.auroc(), ranking.recall(0.05)
    return {
        "covered": auroc.low <= truth["auroc"] <= auroc.high,
        "recall_covered": recall.low <= truth["recall"] <= recall.high,
        "fpr": truth["fpr"],
        "refused": np.isnan(truth["fpr"]),
        "above": auroc.low > 0.5,
    }
