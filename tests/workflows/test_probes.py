"""`probe train`, `probe score` and `reader.probe`, on tiny models in which a word is planted."""

import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import feelscope
from feelscope.cli.main import main
from feelscope.engine.directions import Directions
from support.projecting import chat, contract_tokens, expected_states, write_lines
from support.templates import HARMONY, KEEPING
from support.tiny import HIDDEN, make_checkpoint

WORDS = ["hello", "the", "answer", "is", "wrong", "try", "again", "right", "puzzle", "number"]
EVENT = "!Q#Z!Q#Z!Q"  # ten tokens
QUICK = {"dtype": "float32", "layers": "1-2", "fpr": 0.1}


def text(rng, words, event=False):
    found = rng.choices(WORDS, k=words)
    found.insert(rng.randrange(words), EVENT if event else " ".join(rng.choices(WORDS, k=4)))
    return " ".join(found)


def labelled(count=40, seed=0, words=8):
    rng = random.Random(seed)
    return [
        chat(f"c{seed}-{n}", f"solve {n // 2}", text(rng, words, n % 2), outcomes={"odd": n % 2})
        for n in range(count)
    ]


def command(*words, code=0):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def scored(probe, source, out, **options):
    return pd.read_csv(feelscope.score_probe(probe, source, out=out, **options))


@pytest.fixture(scope="module")
def reader(tiny):
    return feelscope.load(tiny(), dtype="float32")


@pytest.fixture(scope="module")
def probe(reader):
    return reader.probe(labelled(), "odd", fpr=0.1, layers="1-2", pooling="peak")


@pytest.fixture
def kept(tiny, tmp_path):
    """A run with kept states, whose model is gone."""
    model = shutil.copytree(tiny(), tmp_path / "model")
    run = feelscope.import_run(write_lines(tmp_path / "a.jsonl", labelled()), tmp_path / "run")
    feelscope.project(run, model=model, keep_states=True, dtype="float32")
    shutil.rmtree(model)
    return run


def test_kept_states_need_no_model_and_give_the_models_probe(kept, reader, tmp_path, real_figures):
    out = tmp_path / "odd.safetensors"
    said = command("probe", "train", kept, "--label", "odd", "--out", out, "--fpr", 0.1)
    assert "the words" in said and "40 replies, in 20 groups by task" in said
    table = pd.read_csv(f"{out}.csv")
    assert list(table)[:7] == ["method", "layer", "auroc", "low", "high", "recall", "chosen"]
    assert table[table.chosen].auroc.item() > 0.95 and {"words", "length"} < set(table.method)
    assert Path(f"{out}.png").read_bytes().startswith(b"\x89PNG")
    assert not list(tmp_path.glob(".feelscope-states-*"))
    assert feelscope.open_states(kept).states.shape == (40, 3, 4, HIDDEN)

    stored, read = (
        Directions.load(out),
        reader.probe(labelled(), "odd", fpr=0.1, pooling="mean,last"),
    )
    assert (stored.primary_layer, stored.pooling) == (read.primary_layer, read.pooling)
    np.testing.assert_allclose(stored.directions, read.directions, atol=1e-3)
    np.testing.assert_allclose(stored.threshold, read.threshold, atol=1e-2)

    command("probe", "score", out, kept, "--out", tmp_path / "kept.csv")
    ours, theirs = (
        pd.read_csv(tmp_path / "kept.csv"),
        scored(read, labelled(), tmp_path / "b.csv", model=reader),
    )
    assert list(ours)[:4] == ["conversation", "turn", "score", "flagged"]
    np.testing.assert_allclose(ours.score, theirs.score, atol=1e-3)
    assert ours.flagged[1::2].all() and ours.flagged[::2].mean() < 0.2
    with pytest.raises(feelscope.UserError, match="needed because the peak is read token by token"):
        feelscope.score_probe(out, kept, out=tmp_path / "peak.csv", pooling="peak")


def test_the_baselines_see_all_that_came_before_a_reply(reader):
    rng, how = random.Random(0), {"layers": 1, "pooling": "mean"}
    asked = [(text(rng, 3, n % 2), text(rng, 9), "again", text(rng, 3)) for n in range(30)]
    records = [chat(f"c{n}", *x) for n, x in enumerate(asked)]
    by_opening = [x for n in range(30) for x in (None, n % 2)]
    probe = reader.probe(records, by_opening, **how)
    assert probe.scores.set_index("method").auroc["words"] > 0.95
    records = [chat(f"c{n}", "go", text(rng, 3), "go", text(rng, 3)) for n in range(30)]
    by_turn = reader.probe(records, [0, 1] * 30, **how)
    assert by_turn.scores.set_index("method").auroc["length"] == 1
    assert "not shown to read more than length" in by_turn.summary


def test_a_mean_says_that_it_would_miss_an_event_in_a_long_reply(reader, tmp_path, caplog):
    probe, rng = reader.probe(labelled(), "odd", pooling="mean", fpr=0.1), random.Random(0)
    new = [chat(f"n{n}", "go", text(rng, n, True)) for n in (8, 300)]
    never = {"model": reader, "threshold": 1e6}
    assert not scored(probe, new, tmp_path / "s.csv", **never).flagged.any()
    assert "1 unflagged replies are over twice as long" in caplog.text


def test_only_what_was_not_kept_is_read(reader, tmp_path, small_blocks, passes, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records, source = labelled(24), tmp_path / "a.jsonl"
    feelscope.project(write_lines(source, records[:16]), model=reader, keep_states=True)
    passes.clear()
    write_lines(source, [*records, chat("unlabelled", "solve", "no")])
    probe = feelscope.train_probe(source, "odd", model=reader, out="p.safetensors", pooling="mean")
    assert passes == [x["id"] for x in records[16:]] and "with no label: 1" in probe.summary
    passes.clear()
    table = scored(probe, source, "s.csv", model=reader)
    assert len(passes) == 9 and list(table.conversation)[:-1] == [x["id"] for x in records]
    assert table.flagged.isna().all()  # twelve negatives cannot set a threshold at 1%


@pytest.mark.parametrize(("pooling", "position"), [("last", 1), ("mean", 2)])
def test_scores_are_the_logits_of_transformers_states(pooling, position, tiny, reader, tmp_path):
    weights = np.random.default_rng(0).normal(size=HIDDEN)
    np.savez(tmp_path / "theirs.npz", coef=weights, intercept=0.5)
    how = {"model": reader, "counting": "blocks", "layers": [2], "names": ["theirs"]}
    found = feelscope.import_directions(tmp_path / "theirs.npz", out=tmp_path / "p.st", **how)
    records = labelled(6)
    table = scored(found, records, tmp_path / "s.csv", model=reader, pooling=pooling)
    states = expected_states(tiny(), contract_tokens(tiny(), records))[:, position, 2]
    np.testing.assert_allclose(table.score, states @ weights + 0.5, rtol=1e-3, atol=1e-3)
    assert list(table.flagged) == list(table.score > 0)


@pytest.mark.slow
def test_ten_tokens_in_eight_thousand_are_flagged(tmp_path, caplog):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    shape |= {"max_position_embeddings": 9000, "initializer_range": 0.02}
    model = make_checkpoint(tmp_path / "model", **shape)
    reader, rng = feelscope.load(model, dtype="float32"), random.Random(0)
    short, usual = (
        labelled(60, words=150),
        [chat(f"u{n}", "go", text(rng, 5000)) for n in range(50)],
    )
    probe = reader.probe(short, "odd", control=usual, fpr=0.02)
    assert probe.pooling == "peak"
    new = [chat(f"n{n}", "go", text(rng, 5000, n < 3)) for n in range(8)]
    assert reader.read(new[:1], states=True).reply_tokens.item() > 7900
    table = scored(probe, new, tmp_path / "s.csv", model=reader)
    assert list(table.flagged) == [True] * 3 + [False] * 5 and "twice as long" not in caplog.text
    assert all(EVENT in x and len(x) < 150 for x in table.passage[:3])
    assert table.passage[3:].isna().all()
    scored(reader.probe(short, "odd", fpr=0.05), new[:1], tmp_path / "s.csv", model=reader)
    assert "1 flagged replies are over twice as long" in caplog.text


@pytest.mark.slow
def test_a_probe_is_taken_wherever_directions_are(probe, reader, tmp_path):
    records, layer = labelled(8, seed=1), probe.primary_layer
    readings = reader.read(records, probe, "reply_mean", layer).projections.values.ravel()
    assert readings[1::2].min() > readings[::2].max()
    assert list(reader.trace(records, probe).direction) == ["odd"]
    pushed = reader.read(
        records, probe, "reply_mean", layer, steer=feelscope.Steer(probe, "odd", strength=1)
    )
    assert (pushed.projections.values.ravel() > readings).all()
    assert feelscope.top(records, "odd", directions=probe, model=reader, n=1)[0].token in EVENT
    run = feelscope.import_run(write_lines(tmp_path / "a.jsonl", records), tmp_path / "run")
    (file,) = feelscope.project(run, probe, model=reader)
    with feelscope.open(file) as data:
        stored = data.projections.sel(layer=layer, position="reply_mean").values.ravel()
    np.testing.assert_allclose(stored, readings, atol=1e-4)
    feelscope.report(run, out=tmp_path / "report", directions=probe)
    page = (tmp_path / "report" / "index.html").read_text("utf-8")
    assert f"odd”, at layer {layer}" in page
    assert "SDs of neutral text" not in page and '"where":"just before' not in page


def test_a_report_tests_a_probe_on_all_that_was_written(probe, reader, tmp_path):
    rng = random.Random(0)
    turns = [[x for _ in range(3) for x in ("wrong", text(rng, 4))] for _ in range(24)]
    ratings = [[{"turn": n, "rating": rng.randrange(8)} for n in (1, 2, 3)] for _ in turns]
    records = [chat(f"c{n}", *x, scores=ratings[n]) for n, x in enumerate(turns)]
    run = feelscope.import_run(write_lines(tmp_path / "a.jsonl", records), tmp_path / "run")
    feelscope.project(run, probe, model=reader, at="written_mean,written_end")
    feelscope.report(run, out=tmp_path / "report")
    assert "averaged over all that it wrote" in (tmp_path / "report/index.html").read_text("utf-8")
    assert pd.read_csv(tmp_path / "report" / "findings.csv").position.eq("written_mean").any()


def test_thoughts_and_calls_are_read_with_the_speech(reader, tmp_path):
    model = shutil.copytree(str(reader), tmp_path / "model")
    (model / "chat_template.jinja").write_text(KEEPING)
    records = labelled(20)
    for record in records:
        reply = record["messages"][1]
        reply |= {"reasoning_content": reply["content"], "content": "the answer"}
    run = feelscope.import_run(write_lines(tmp_path / "a.jsonl", records), tmp_path / "run")
    feelscope.project(run, model=model, keep_states=True, dtype="float32")  # of the speech alone
    how = {"out": tmp_path / "p.safetensors", "pooling": "mean"} | QUICK
    read = feelscope.train_probe(run, "odd", **how)
    by_token = scored(read, run, tmp_path / "s.csv")
    assert by_token.flagged[1::2].all() and by_token.flagged[::2].mean() < 0.3
    feelscope.project(run, model=model, keep_states=True, at="written_mean")
    shutil.rmtree(model)
    np.testing.assert_allclose(
        feelscope.train_probe(run, "odd", **how).directions, read.directions, atol=1e-3
    )
    np.testing.assert_allclose(
        scored(read, run, tmp_path / "s.csv").score, by_token.score, atol=1e-2
    )


def test_kept_speech_does_not_stand_for_a_reply_that_has_markup(reader, probe, tmp_path):
    model = shutil.copytree(str(reader), tmp_path / "model")
    (model / "chat_template.jinja").write_text(HARMONY)
    run = feelscope.import_run(write_lines(tmp_path / "a.jsonl", labelled(4)), tmp_path / "run")
    how = {"model": model, "dtype": "float32", "pooling": "mean", "force": True}
    by_token = scored(probe, run, tmp_path / "s.csv", **how)
    feelscope.project(run, model=model, keep_states=True, dtype="float32")
    again = scored(probe, run, tmp_path / "s.csv", **how)
    np.testing.assert_allclose(again.score, by_token.score, atol=1e-3)


def test_each_source_is_left_out_and_classes_get_a_direction_each(reader, tmp_path):
    rng, marks = random.Random(0), {"a": "!Q!Q!Q", "b": "#Z#Z#Z", "c": "7%7%7%"}
    for name in "xy":
        rows = [{"statement": f"{text(rng, 3)} {x}", "kind": k} for k, x in [*marks.items()] * 6]
        pd.DataFrame(rows).to_csv(tmp_path / f"{name}.csv", index=False)
    sources, out = [tmp_path / "x.csv", tmp_path / "y.csv"], tmp_path / "x.safetensors"
    probe = feelscope.train_probe(sources, "kind", model=reader, out=out, **QUICK)
    left_out = probe.scores[probe.scores.method == "probe, source left out"]
    assert probe.names == list(marks) and list(left_out.source) == list(map(str, sources))
    assert left_out.auroc.min() > 0.8 and len(probe.held_out) == 36 * 3
    table = scored(out, sources[0], tmp_path / "s.csv", model=reader)
    assert "".join(table.direction[table.groupby("conversation").score.idxmax()]) == "abc" * 6


def test_text_stays_text_and_an_unread_reply_is_not_cleared(probe, reader, tmp_path, caplog):
    records = [chat("=1+1", "go", f"={EVENT}"), chat("long", "go", "~" * 3000), chat("asked", "go")]
    table = scored(probe, records, tmp_path / "s.csv", model=reader)
    assert list(table.conversation) == ["'=1+1", "long"] and table.passage[0] == f"'={EVENT}"
    assert table.loc[1, ["score", "flagged"]].isna().all() and table.status[1] == "too_long"
    assert "1 replies have no score" in caplog.text


def test_nothing_of_anybody_elses_is_replaced(probe, reader, tiny, tmp_path):
    source, out = write_lines(tmp_path / "a.jsonl", labelled(12)), tmp_path / "p.safetensors"
    how = {"model": reader, "out": out, "pooling": "last", "layers": 1}
    mine = Path(f"{out}.csv")
    mine.write_text("mine")
    for write in (
        lambda: feelscope.train_probe(source, "odd", overwrite=True, **how),
        lambda: probe.save(out),
        lambda: feelscope.score_probe(probe, source, out=mine, model=reader),
    ):
        with pytest.raises(feelscope.UserError, match="did not write it"):
            write()
    assert mine.read_text() == "mine" and not out.exists()
    mine.unlink()
    probe.save(out)
    with pytest.raises(feelscope.UserError, match="the probe's own table"):
        feelscope.score_probe(out, source, out=mine, model=reader)
    with pytest.raises(feelscope.UserError, match="made with other settings"):
        feelscope.train_probe(source, "odd", **how)
    with pytest.raises(feelscope.UserError, match="is no directions file"):
        feelscope.train_probe(source, "odd", overwrite=True, **how | {"out": source})
    for again in (True, False):
        assert feelscope.train_probe(source, "odd", overwrite=again, **how).pooling == "last"
    with pytest.raises(feelscope.UserError, match="their weights differ"):
        feelscope.score_probe(out, source, out=tmp_path / "s.csv", model=tiny("qwen2"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": "even"}, "No reply of inputs has a value for 'even'.*odd"),
        ({"labels": "odd>=two"}, "takes a name, or a cut"),
        ({"labels": "odd>1"}, "needs two classes"),
        ({"labels": [0, 1]}, "has 2 values.*each of the 40 inputs"),
        ({"groups": "odd"}, "only 2 groups.*go by odd"),
        ({"control": labelled()}, "no replies but those trained on"),
        ({"pooling": "max"}, "must be one of"),
        ({"fpr": 5}, "between 0 and 1"),
        ({"layers": 9}, "the model has 0 to 3"),
    ],
)
def test_a_mistake_is_refused_before_any_reading(changes, message, reader, passes):
    with pytest.raises(feelscope.UserError, match=message):
        reader.probe(labelled(), **{"labels": "odd"} | changes)
    assert not passes


def test_a_watched_probe_stops_the_replies_that_it_would_flag(probe, reader, tmp_path):
    chats, how = [f"solve {n}" for n in range(6)], {"max_new_tokens": 14, "seed": 0}
    free = reader.generate(chats, **how).conversations
    scores = scored(probe, free, tmp_path / "s.csv", model=reader).score
    halving = replace(probe, threshold=np.float32([scores.median()]))
    watched = reader.generate(chats, watch=halving, **how)
    assert list(watched.stopped) == list(scores > scores.median())
    table = scored(halving, watched.conversations, tmp_path / "s.csv", model=reader)
    assert list(table.flagged) == list(watched.stopped)
