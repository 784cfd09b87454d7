"""No command replaces or deletes a file that feelscope did not write."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import feelscope
from feelscope.cli.main import main
from feelscope.experiment.rollouts import continuations
from feelscope.ownership import redrawn
from feelscope.workflows.preflight import preflight
from support.calibrating import small_calibration
from support.grids import slow
from support.judging import no_certificates
from support.openai_server import openai_server
from support.projecting import random_chats, write_lines
from support.study import STUDY, write_study
from support.tiny import HIDDEN, LAYERS

MODEL, SET = "--model {at}/first", "{at}/set.safetensors"
READ = f"--directions {SET} --dtype float32"
PLAY = f"{MODEL} --protocol {{at}}/push.toml --rollouts 2 --max-new-tokens 2 --dtype float32"
TEXTS = "--neutral {at}/neutral.jsonl --dtype float32"
# Each command's arguments, and more of them that make it replace its earlier work.
COMMANDS = {
    "branch": ("run --arms {at}/arms.toml", "--after 1"),
    "calibrate": (
        f"{MODEL} --out out --reference {{at}}/base --texts {{at}}/texts.toml --depth 0.75 "
        "--steps 2 --rollouts 5 --dtype float32",
        "--steps 1",
    ),
    "demo": ("--out out", ""),
    "directions build": (f"{{at}}/stories.jsonl {MODEL} {TEXTS} --out named", "--seed 1"),
    "directions check": (f"{SET} {TEXTS} --out out", ""),
    "directions export": (f"{SET} --direction calm --out named.gguf", ""),
    "directions import": (f"{{at}}/v.npz {MODEL} --counting blocks --out named", ""),
    "directions stories": (
        "--model m --base-url {url} --feelings sad,calm --topics {at}/first.txt --per-topic 1 "
        "--neutral 1 --out named.jsonl",
        "--seed 1",
    ),
    "elicit": (
        "run --reference {at}/base --concept {at}/c.toml --judge offline --dtype float32",
        "--seed 1",
    ),
    "export": ("{at}/read --out named.csv", ""),
    "import": ("{at}/steered/conversations.jsonl --out out", "--protocol other"),
    "judge": ("run --judge offline", ""),
    "merge": ("sharded", ""),
    "probe score": (f"{SET} {{at}}/run --dtype float32 --out named.csv", "--threshold 1"),
    "probe train": (
        f"{{at}}/labelled.jsonl --label odd {MODEL} --dtype float32 --pooling mean --out named",
        "--seed 1",
    ),
    "project": (f"{{at}}/run {READ} --keep-states --tokens 1 --out out", "--layers 2"),
    "report": ("{at}/read --out out", ""),
    "rollout": (f"{PLAY} --steer {SET}:calm:1:1 --out out", "--seed 1"),
    "status": ("{at}/read", ""),
    "study": ("{at}/study.toml --out out", "--rollouts 3"),
    "top": ("{at}/read --direction calm", ""),
    "verify": (f"{MODEL} --dtype float32", ""),
}
SLOW = {"calibrate", "demo", "verify"}
# The second would pass for a journal whose last line is torn.
CONTENTS = [b'{"mine": 1}\n', b"my own notes"]


def commands(group=main, path=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    at = tmp_path_factory.mktemp("inputs")
    with pytest.MonkeyPatch.context() as patch:
        small_calibration(at, patch)
    text = STUDY.partition("[what_if]")[0].replace(', "./second"', "")
    write_study(at, text.replace(', "plain.toml"', ""))
    chats = [x | {"outcomes": {"odd": n % 2}} for n, x in enumerate(random_chats(12, turns=1))]
    write_lines(at / "labelled.jsonl", chats)
    (at / "first.txt").write_text("Well\n")
    (at / "c.toml").write_text('name = "distress"\nopenings = "first.txt"')
    np.savez(at / "v.npz", calm=np.random.default_rng(0).normal(size=(LAYERS, HIDDEN)))
    model, directions = {"model": str(at / "first"), "dtype": "float32"}, at / "set.safetensors"
    texts = {"stories": at / "stories.jsonl", "neutral": at / "neutral.jsonl"}
    feelscope.build_directions(out=directions, **texts, **model)
    play = {"protocol": at / "push.toml", "rollouts": 2, "max_new_tokens": 2} | model
    feelscope.rollout(out=at / "run", **play)
    feelscope.rollout(out=at / "steered", steer=f"{directions}:calm:1:1", **play)
    feelscope.project(shutil.copytree(at / "run", at / "read"), directions, tokens=1, **model)
    feelscope.project(at / "run", directions, out=at / "sharded", shard="0/1", **model)
    return at


class Desk:
    """Runs one command in the current folder."""

    def __init__(self, name, inputs, url):
        self.name, self._inputs, self._url = name, inputs, url
        has = {option for param in dict(commands())[name].params for option in param.opts}
        self.overwrite = "--overwrite" if "--overwrite" in has else ""

    def clear(self):
        for path in Path().iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if (worked_in := COMMANDS[self.name][0].split()[0]) in ("run", "sharded"):
            shutil.copytree(self._inputs / worked_in, worked_in)

    def run(self, more=""):
        line = f"{self.name} {COMMANDS[self.name][0]} {more}".format(at=self._inputs, url=self._url)
        return CliRunner().invoke(main, line.split(), catch_exceptions=False)

    def learn_names(self):
        self.clear()
        before = files()
        assert (result := self.run()).exit_code == 0, result.output
        return sorted(files() - before)

    def keeps(self, mine, contents, more):
        """Only a file that the command names may go, and only with --overwrite."""
        for path in mine:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)
        result = self.run(more)
        for path in mine:
            if not ("--overwrite" in more and str(path) in COMMANDS[self.name][0].split()):
                assert path.exists() and path.read_bytes() == contents, (path, more, result.output)
        return result


def files():
    return {path for path in Path().rglob("*") if path.is_file()}


# `serve` needs vLLM, so tests/generation/test_serving.py tries its one output, the flags.
@pytest.fixture(params=[slow(x) if x in SLOW else x for x, _ in commands() if x != "serve"])
def desk(request, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "loopback")
    no_certificates(monkeypatch)
    monkeypatch.setattr(continuations, "HISTORIES", 1)
    monkeypatch.setattr(
        "feelscope.workflows.study.preflight",
        lambda file, *rest: preflight(inputs / "study.toml" if file == "demo" else file, *rest),
    )
    if request.param in ("calibrate", "demo", "study"):
        small_calibration(inputs, monkeypatch)
    with openai_server() as server:
        yield Desk(request.param, inputs, server.url)


def test_every_command_leaves_a_users_files_of_the_same_names(desk):
    names = desk.learn_names()
    assert bool(names) == (desk.name not in ("status", "top", "verify"))
    for more in {"", desk.overwrite} if names else ():
        for contents in CONTENTS:
            desk.clear()
            desk.keeps(names, contents, more)


@pytest.mark.slow
def test_nor_does_it_touch_one_alone_or_those_put_among_its_own(desk):
    if not (names := desk.learn_names()):
        return
    mine = ["notes.txt", ".draft.partial", "mine.csv", "mine/plan.json"]
    folders = {path.parent for path in names}
    again = f"{COMMANDS[desk.name][1]} {desk.overwrite}"
    result = desk.keeps([folder / x for folder in folders for x in mine], CONTENTS[0], again)
    assert result.exit_code == 0 or "holds other files" in result.output, result.output
    # A calibration's seeds are studies, and a demo is one.
    deepest = {"calibrate": 2, "demo": 0}.get(desk.name, 99)
    for path in {x.name: x for x in names if len(x.parts) <= deepest and x.name[0] != "."}.values():
        desk.clear()
        desk.keeps([path], CONTENTS[1], desk.overwrite)


def test_replacing_a_run_takes_all_that_was_made_from_it_and_nothing_else(inputs, tmp_path):
    run = Path(shutil.copytree(inputs / "read", tmp_path / "run"))
    feelscope.judge(run, judge="offline")
    mine = ["ratings/human.csv", "ratings/offline/notes.txt", "projections/first/mine.h5"]
    mine += ["projections/plan.json", "loss.jsonl", "steering.safetensors", "branches.json"]
    for name in mine:
        (run / name).write_bytes(CONTENTS[0])
    feelscope.import_run(write_lines(tmp_path / "in.jsonl", random_chats(2)), run, overwrite=True)
    left = {str(x.relative_to(run)) for x in run.rglob("*") if x.is_file()}
    assert left == {*mine, "run.json", "conversations.jsonl", ".lock"}


def draw(folder, **texts):
    with redrawn(folder, "report") as new:
        for name, text in texts.items():
            (new / f"{name}.csv").write_text(text)


def test_a_drawn_file_is_the_users_once_it_is_edited_and_a_refusal_changes_nothing(tmp_path):
    draw(tmp_path, summary="1", floor="1", extra="1")
    (tmp_path / "floor.csv").write_text("edited")
    with pytest.raises(feelscope.UserError, match=r"floor\.csv.*move it away"):
        draw(tmp_path, summary="2")
    (tmp_path / "floor.csv").rename(tmp_path / "other.csv")
    with pytest.raises(feelscope.UserError, match=r"other\.csv"):
        draw(tmp_path, summary="2", other="2")
    assert (tmp_path / "summary.csv").read_text() == "1"
    draw(tmp_path, summary="2")
    found = {x.name: x.read_text() for x in tmp_path.glob("*.csv")}
    assert found == {"summary.csv": "2", "other.csv": "edited"}


def test_a_drawing_that_is_killed_halfway_is_drawn_again(tmp_path, monkeypatch):
    draw(tmp_path, summary="1", turns="1")
    moves = iter([shutil.move])
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(shutil, "move", lambda *paths: next(moves, None)(*paths))
        draw(tmp_path, summary="2", turns="2")
    assert {x.read_text() for x in tmp_path.glob("*.csv")} == {"1", "2"}
    draw(tmp_path, summary="3", turns="3")
    assert {x.read_text() for x in tmp_path.glob("*.csv")} == {"3"}


def test_a_report_from_before_there_were_lists_is_redrawn(inputs, tmp_path):
    (tmp_path / "figures").mkdir()
    (tmp_path / "figures/.drawn.json").write_text(json.dumps(["old"]))
    (tmp_path / "index.html").write_text("<!doctype html>\n<title>feelscope: m</title>")
    for name in ("summary", "sweeps"):
        (tmp_path / f"{name}.csv").write_text("run,model,protocol,condition,judge,n\r\n")
    for name in ("old.png", "old.csv", "mine.png"):
        (tmp_path / "figures" / name).write_text("a figure")
    feelscope.report(inputs / "run", tmp_path)
    assert not [*tmp_path.rglob("old.*"), *tmp_path.glob("sweeps.csv")]
    assert (tmp_path / "figures/mine.png").exists()


@pytest.mark.parametrize("desk", ["directions check"], indirect=True)
def test_so_is_a_check(desk, monkeypatch):
    names = desk.learn_names()
    Path("out/.feelscope-check.json").unlink()
    for path in (x for x in names if x.suffix in (".png", ".svg")):
        path.write_text("Matplotlib version 3, https://matplotlib.org/")
    assert desk.run().exit_code == 0 and files() == set(names)
