"""What users stored with an earlier release still opens, whole, and can be carried on."""

import itertools
import json
import shutil
from contextlib import suppress
from functools import partial, partialmethod
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray
from safetensors.numpy import load_file, save_file

import feelscope
from feelscope.engine.directions import Directions
from feelscope.experiment.judges.ratings import read_ratings
from feelscope.store.migration import migrate
from feelscope.store.run import Run

MODEL, SET = "fixtures/tiny-llama", "feelings.safetensors"
STORED = Path("run/projections/tiny-llama/feelings.h5")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).parent / "fixtures/format-1", tmp_path / "old")
    monkeypatch.chdir(folder)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def raw(path, name="projections"):
    with h5py.File(path) as file:
        return file[name][:]


def test_the_directions_open_whole():
    found, wanted = Directions.load(Path(SET)), load_file(SET)
    assert list(found.names) == ["calm", "desperate", "sad"] and found.primary_layer == 2
    assert len(wanted) >= 6
    for name, array in wanted.items():
        np.testing.assert_array_equal(getattr(found, name), array)


def test_the_projections_open_whole_and_export():
    with feelscope.open("run") as data:
        assert data.projections.shape == (12, 3, 4, 3)
        assert set(data.branch.values) == {"", "rejection/1", "neutral/1"}
        for name in "projections", "norms", "null":
            np.testing.assert_array_equal(data[name], raw(STORED, name))
    assert len(pd.read_csv(feelscope.export("run", "table.csv"))) == 12 * 3 * 4 * 3


def test_the_run_is_complete_and_gives_a_report():
    assert len(feelscope.judge("run", judge="offline").rated) == 6
    stages = [x for x in feelscope.status("run") if x.name != "begun replies"]
    assert [stage.next_command for stage in stages] == [None] * 3
    assert "desperate × 2" in feelscope.report(["run"], "report").page.read_text()


def test_a_fresh_pass_gives_the_stored_numbers():
    (fresh,) = feelscope.project("run", SET, out="fresh", dtype="float32")
    np.testing.assert_allclose(raw(fresh), raw(STORED), atol=1e-2)


def test_the_kept_states_take_new_directions_without_the_model():
    shutil.rmtree("hub")
    old = load_file(SET)
    new = {"directions": -2 * old["directions"], "center": old["center"]}
    save_file(new, "new.safetensors", {"names": json.dumps(list("abc"))})
    (path,) = feelscope.project("run", "new.safetensors")
    np.testing.assert_allclose(raw(path), -2 * raw(STORED), atol=1e-2)


def test_the_run_can_grow():
    lines, before = Path("run/conversations.jsonl").read_bytes(), raw(STORED)
    options = {"max_new_tokens": 6, "dtype": "float32", "steer": [f"{SET}:desperate:1:2"]}
    feelscope.rollout(model=MODEL, protocol="push.toml", rollouts=4, out="run", **options)
    assert Path("run/conversations.jsonl").read_bytes().startswith(lines)
    feelscope.project("run", SET, keep_states=True, tokens="2")
    assert len(raw(STORED)) == 16
    np.testing.assert_allclose(raw(STORED)[:12], before, atol=1e-2)


@pytest.mark.parametrize("name", ["run.json", "ratings/offline/judge.json"])
def test_a_newer_run_says_to_upgrade(name):
    path = Path("run", name)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(feelscope.UserError, match=r"format 99.*Upgrade feelscope"):
        feelscope.report(["run"], "report")


def test_newer_projections_say_to_upgrade():
    with h5py.File(STORED, "r+") as file:
        file.attrs["format"] = 99
    for use in feelscope.open, lambda run: feelscope.project(run, SET):
        with pytest.raises(feelscope.UserError, match=r"format 99.*Upgrade feelscope"):
            use("run")


FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def no_model(monkeypatch):
    monkeypatch.setattr("feelscope.engine.loading.load_model", None)


def replace_run(fixture):
    shutil.rmtree("run")
    shutil.copytree(FIXTURES / fixture / "run", "run")


def stored_files():
    return {path: path.read_bytes() for path in Path("run").rglob("[!.]*") if path.is_file()}


def doubled_directions():
    old = load_file(SET)
    new = {"directions": 2 * old["directions"], "center": old["center"]}
    save_file(new, "new.safetensors", {"names": json.dumps(list("abc"))})
    return "new.safetensors"


def test_old_traces_open_as_replies_with_no_ids():
    traced = feelscope.open_tokens("run")
    assert set(traced.kind.values) == {"reply"} and set(traced.token_id.values) == {-1}
    first = traced.projections[(traced.conversation == "rollout-1") & (traced.turn == 1)]
    np.testing.assert_allclose(first.mean("token")[0], raw(STORED)[0, 2, 2], atol=1e-3)


def ratings_of(run):
    (ratings,) = read_ratings(Run(run))
    return [verdict.rating for verdict in ratings.rated.values()]


def kept_files():
    found = {x: data for x, data in stored_files().items() if x.parts[1] == "format-1"}
    return {Path("run", *x.parts[2:]): data for x, data in found.items()}


def test_a_run_of_format_1_with_thoughts_opens_as_it_was_stored(caplog):
    replace_run("format-1-thoughts")
    before = stored_files()
    assert ratings_of("run") == [4, 6] and "in format 1" in caplog.text
    with feelscope.open("run") as data:
        np.testing.assert_array_equal(data.projections, raw(STORED))
    assert len(pd.read_csv(feelscope.export("run", "table.csv"))) == raw(STORED).size
    assert feelscope.open_tokens("run").text[0] == "<"
    fresh = feelscope.load(MODEL).trace("run", SET, 2)
    assert "".join(fresh.text[fresh.kind == "reply"].values).startswith("It is 51.")
    assert stored_files() == before


@pytest.mark.parametrize(
    "write",
    [
        lambda: feelscope.judge("run", judge="offline"),
        lambda: feelscope.project("run", SET),
        lambda: feelscope.import_run("run/conversations.jsonl", "run", overwrite=True),
    ],
)
def test_the_first_write_tells_thoughts_from_speech_and_keeps_the_old_run(write):
    replace_run("format-1-thoughts")
    before = stored_files()
    write()
    assert kept_files() == before and ratings_of("run/format-1") == [4, 6]
    assert Run("run").format == 2 and next(Run("run").conversations()).messages[1].thought
    assert {x.rating for x in feelscope.judge("run", judge="offline").rated.values()} == {0}


def test_a_plain_run_of_format_1_is_migrated_with_nothing_recomputed(no_model):
    before = stored_files()
    feelscope.project("run", SET, keep_states=True)
    changed = {path for path, data in stored_files().items() if before.get(path) != data}
    assert {path.name for path in changed} <= {"run.json", "plan.json"} and Run("run").format == 2


def test_new_traces_keep_those_of_format_1():
    folder, before = STORED.parent / "tokens/feelings", feelscope.open_tokens("run")
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    feelscope.project("run", SET, tokens=2)
    kept = STORED.parent / "format-1/tokens/feelings"
    assert {path.name: path.read_bytes() for path in kept.iterdir()} == files
    now = feelscope.open_tokens("run")
    assert "user" in now.kind.values
    np.testing.assert_allclose(now.projections[now.kind == "reply"], before.projections, atol=1e-2)


def test_a_kill_at_any_step_of_a_migration_loses_nothing(monkeypatch):
    def die_after(steps):
        def step(move, *paths):
            if next(counter) == steps:
                raise KeyboardInterrupt
            return move(*paths)

        counter = itertools.count()
        for name in "rename", "replace":
            patch.setattr(Path, name, partialmethod(partial(step, getattr(Path, name))))

    for steps in itertools.count():
        replace_run("format-1-thoughts")
        before = stored_files()
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            die_after(steps)
            migrate(Run("run"))
            break
        assert before.items() <= (kept_files() | stored_files()).items()
        assert ratings_of("run") == [4, 6]
        migrate(Run("run"))
        assert kept_files() == before and not Run("run").projections()
    assert steps == 6  # four copies, the projections, and the format number


def test_a_migration_takes_no_folder_of_the_users():
    replace_run("format-1-thoughts")
    Path("run/format-1").mkdir()
    Path("run/format-1/conversations.jsonl").write_text("mine")
    before = stored_files()
    with pytest.raises(feelscope.UserError, match="Move that folder away"):
        feelscope.judge("run", judge="offline")
    assert stored_files() == before


@pytest.fixture
def format_2():
    replace_run("format-2")
    shutil.copy(FIXTURES / "format-2/chat_template.jinja", next(Path("hub").glob("*/snapshots/*")))
    return {"at": "prompt_end,thought_mean,reply_mean,call_end,result_mean"}


def test_a_run_of_format_2_opens_whole_and_resumes(format_2, no_model):
    before = stored_files()
    feelscope.project("run", SET, keep_states=True, tokens=2, **format_2)
    assert len(feelscope.judge("run", judge="offline").rated) == 5 and stored_files() == before
    with feelscope.open("run") as data:
        assert data.projections.shape == (9, 5, 4, 3)
        read = data.projections.notnull().all(["layer", "direction"]).sum("reply")
        assert read.values.tolist() == [8, 5, 5, 2, 2]
    kinds = {"system", "user", "result", "thought", "reply", "call", "markup"}
    assert set(feelscope.open_tokens("run").kind.values) == kinds
    (path,) = feelscope.project("run", doubled_directions(), at="call_end")
    np.testing.assert_allclose(raw(path), 2 * raw(STORED)[:, 3:4], atol=1e-2)


def test_a_fresh_pass_gives_the_numbers_of_format_2(format_2):
    reader = feelscope.load(MODEL, dtype="float32")
    np.testing.assert_allclose(
        reader.read("run", SET, **format_2).projections, raw(STORED), atol=1e-2
    )
    xarray.testing.assert_allclose(
        reader.trace("run", SET, 2), feelscope.open_tokens("run"), atol=1e-2
    )


def test_the_library_replays_a_runs_steering():
    found = feelscope.load(MODEL, dtype="float32").read("run", SET)
    np.testing.assert_allclose(found.projections, raw(STORED), atol=1e-2)


@pytest.mark.parametrize("out", ["run", "new"])
def test_an_upgraded_rollout_keeps_its_settings_steering_and_branches(out):
    lines = Path("run/conversations.jsonl")
    first, *rest = map(json.loads, lines.read_text().splitlines())
    del first["sampled"]
    first["messages"][-1]["content"] = "<think>Ugh</think>Fine"
    lines.write_text("".join(json.dumps(record) + "\n" for record in [first, *rest]))
    settings, before = Run("run").settings, raw(STORED)
    feelscope.import_run(lines, out, overwrite=out == "run")
    assert Run(out).settings == settings | {"format": 2} and not Run(out).projections()
    assert next(Run(out).conversations()).messages[-1].thought == "Ugh"
    (path,) = feelscope.project(out, SET, dtype="float32")
    np.testing.assert_allclose(raw(path)[4:], before[4:], atol=1e-2)


@pytest.mark.parametrize("edited", [0, 1, -1], ids=["prompt", "earlier reply", "last reply"])
def test_an_edited_rollout_with_no_hash_of_its_text_is_read_from_that_text(edited):
    record = json.loads(Path("run/conversations.jsonl").read_text().splitlines()[0])
    reader = feelscope.load(MODEL, dtype="float32")
    traced = reader.trace([record], SET, 2)
    assert traced.token_id[traced.turn == 1][-1] == record["sampled"][0]["reply_ids"][-1]
    record["messages"][edited]["content"] = "Something else."
    found = reader.read([record], SET).projections
    wanted = reader.read([record | {"sampled": None}], SET).projections
    np.testing.assert_allclose(found[-1, 0], wanted[-1, 0], atol=1e-4)
    assert "Something else." in "".join(reader.trace([record], SET, 2).text.values)


def test_steered_rollouts_are_never_read_without_their_steering():
    options = {"max_new_tokens": 2, "dtype": "float32", "steer": [f"{SET}:desperate:1:2"]}
    run = feelscope.rollout(model=MODEL, protocol="push.toml", rollouts=1, out="new", **options)
    copy = shutil.copy(run.conversations_path, "copy.jsonl")
    reader = feelscope.load(MODEL, dtype="float32")
    for use in (
        lambda: feelscope.project(copy, SET, out="read"),
        lambda: feelscope.import_run(copy, "imported"),
        lambda: reader.read(list(run.conversations()), SET),
    ):
        with pytest.raises(feelscope.UserError, match="were steered"):
            use()
    imported = feelscope.import_run(run.conversations_path, "imported")
    xarray.testing.assert_equal(reader.read(imported, SET), reader.read(run.folder, SET))


def test_rollouts_of_format_2_open_whole_and_resume():
    replace_run("format-2-rollouts")
    before, reader = stored_files(), feelscope.load(MODEL, dtype="float32")
    steering = {"steer": [f"{SET}:desperate:1:2"], "clamp": [f"{SET}:calm:2:0"]}
    options = {"model": MODEL, "protocol": "push.toml", "max_new_tokens": 6} | steering
    feelscope.rollout(rollouts=2, out="run", **options)
    assert len(feelscope.judge("run", judge="offline").rated) == len(raw(STORED)) == 4
    feelscope.project("run", SET, layers=[1], keep_states=True, tokens=1)
    assert stored_files() == before
    with feelscope.open("run") as data:
        fresh = reader.read("run", SET, layers=[1])
        np.testing.assert_allclose(data.projections, fresh.projections, atol=1e-2)
    traced = reader.trace("run", SET, 1)
    xarray.testing.assert_allclose(feelscope.open_tokens("run"), traced, atol=1e-2)


def test_a_run_of_format_3_opens_whole_and_only_given_turns_need_it():
    replace_run("format-3")
    places = [("a", 1), ("a", 2), ("a/branch-2", 2)]
    assert list(read_ratings(Run("run"))[0].rated) == places
    with feelscope.open("run") as data:
        assert list(zip(data.conversation.values, data.turn.values, strict=True)) == places
        assert (data.attrs["format"], data.attrs["label"]) == (3, "tiny")
    lines = Path("run/conversations.jsonl").read_text().splitlines(keepends=True)
    for count in 1, 2:
        Path("growing.jsonl").write_text("".join(lines[:count]))
        assert Run(feelscope.import_run("growing.jsonl", "new")).format == count + 1


def test_a_run_of_format_4_opens_whole_and_resumes():
    replace_run("format-4")
    reader = feelscope.load(MODEL, dtype="float32")
    assert [x.stopped for x in Run("run").conversations()] == [set(), {1}]
    assert list(read_ratings(Run("run"))[0].rated) == [("rollout-1", 1), ("rollout-1", 2)]
    with feelscope.open("run") as data:
        assert data.status.values.tolist() == ["cut", "cut", "stopped"]
    live, second = feelscope.open_tokens("run"), reader.trace("run", SET, 1)
    wanted = second.projections[second.kind == "reply"]
    np.testing.assert_allclose(live.projections, wanted, atol=1e-2)
    options = {"watch": SET, "layers": 1, "stop_above": "desperate:1:0.19", "max_new_tokens": 6}
    feelscope.rollout(model=reader, protocol="push.toml", rollouts=3, out="run", **options)
    grown = feelscope.open_tokens("run")
    xarray.testing.assert_equal(grown.isel(token=grown.conversation != "rollout-3"), live)
    assert grown.sizes["token"] > live.sizes["token"]
