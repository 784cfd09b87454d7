"""After any damage, a study is right, or gives advice that makes it right."""

import json

import pandas as pd
import pytest

import feelscope
from feelscope.experiment.rollouts import continuations
from feelscope.files import Journal
from support.damage import cases, follow_advice, spoil
from support.projecting import write_lines
from support.shortcuts import draw_little, shorten_distress
from support.study import STUDY, write_study
from support.tiny import make_checkpoint

RUN, SWEPT = "runs/first/push", "runs/first/push_desperate_+3"
IN_A_STUDY = ["study.json", "directions/*/*.safetensors", "report/.feelscope-report.json"]
IN_A_STUDY += ["report/verdicts.csv", f"{SWEPT}/loss.jsonl", f"{SWEPT}/steering.safetensors"]
IN_A_STUDY += [
    f"{folder}/{name}"
    for folder in (RUN, f"{RUN}/continuations/*/*")
    for name in ("run.json", "conversations.jsonl", "ratings/*/judge.json", "ratings/*/*.jsonl")
]
IN_A_STUDY += [f"{RUN}/branches.json"] + [
    f"{RUN}/projections/first/{name}"
    for name in ("*.h5", "*.control.json", "blocks/*/*.json", "tokens/*/*.json", "tokens/*/*rs")
]


def small_study(file, **options):
    with pytest.MonkeyPatch.context() as patch:
        draw_little(patch)
        shorten_distress(file.parent, patch)
        patch.setattr(continuations, "HISTORIES", 1)
        page = feelscope.study(file, file.parent / "out", **options).page
    return {path.name: pd.read_csv(path) for path in page.parent.glob("*.csv")}


@pytest.fixture(scope="module")
def studied(tmp_path_factory):
    text = STUDY.replace('models = ["./first", "./second"]', "").replace(', "plain.toml"', "")
    text = text.replace("shuffled = 1", "shuffled = 0").replace("cross_read = true", "")
    text += '[[models]]\nname = "./first"\nreference = "./base"'
    file = write_study(folder := tmp_path_factory.mktemp("study"), text)
    make_checkpoint(folder / "base", seed=1)
    return file, file.parent / "out", small_study(file)


@pytest.mark.parametrize(("pattern", "damage"), cases(IN_A_STUDY, 13))
def test_a_study(studied, restoring, pattern, damage):
    file, out, right = studied
    restoring(out)
    path = spoil(out, pattern, damage)
    found = follow_advice(lambda **options: small_study(file, **options), path, out)
    assert found.keys() == right.keys()
    for name, table in right.items():
        pd.testing.assert_frame_equal(found[name], table, atol=1e-3, obj=name)


def test_an_edited_replys_loss_is_measured_again(studied, restoring):
    file, out, _ = studied
    restoring(out)
    path, losses = out / SWEPT / "conversations.jsonl", Journal(out / SWEPT / "loss.jsonl")
    records, before = [json.loads(x) for x in path.read_text().splitlines()], list(losses)
    records[1]["messages"][-1]["content"] = "try again"
    write_lines(path, records)
    sweeps = small_study(file, overwrite=True)["sweeps.csv"]
    *old, new = losses
    assert old == before and (new["conversation"], new["turn"]) == ("rollout-2", 2)
    (mean,) = sweeps[(sweeps.value == 3) & sweeps.measure.str.contains("loss", case=False)].estimate
    assert mean == pytest.approx(sum(x["loss"] for x in [*old[:-1], new]) / 4)
