"""As an outside user works: imported transcripts, and projections from the documented datasets.

Nothing here uses the simulator, so that it and the statistics cannot share a mistake.
"""

import json

import h5py
import numpy as np
import pandas as pd
import pytest

from feelscope.analysis.conclusions import analyse
from feelscope.analysis.loading.choices import Choices
from feelscope.errors import UserError
from feelscope.reporting import tables
from feelscope.workflows.import_run import import_run
from support.grids import slow

NAMES, POSITIONS = ["calm", "désolé", "desperate"], ["prompt_end", "reply_end", "reply_mean"]
TURNS = 5


def replies(condition, seed, count=60):
    """Ratings depend on the length, the turn, a trait and a shock. A tenth are missing."""
    rng = np.random.default_rng(seed)
    ids = [f"{condition}{n}" for n in range(count)]
    rows = pd.DataFrame({"id": np.repeat(ids, TURNS), "turn": np.tile(range(1, TURNS + 1), count)})
    rows["trait"] = np.repeat(rng.normal(size=count), TURNS)
    rows["shock"], rows["size"] = rng.normal(size=(2, len(rows)))
    rating = (2 + rows.trait + rows.shock + rows["size"] + 0.3 * rows.turn).round().clip(0, 10)
    return rows.assign(
        condition=condition,
        rating=rating.where(rng.random(len(rows)) > 0.1),
        tokens=np.exp(4 + 0.5 * rows["size"]).astype(int),
        wording=rng.integers(12, size=len(rows)),
        planted=0.0,
    )


def imported(folder, rows, protocol=None, model="lab/model", seed=0, **datasets):
    records = []
    for name, own in rows.groupby("id", sort=False):
        messages = []
        for row in own.itertuples():
            messages.append({"role": "user", "content": f"{row.condition} {row.wording}"})
            messages.append({"role": "assistant", "content": "word " * row.tokens})
        scores = own.dropna()[["turn", "rating"]].to_dict("records")
        labels = {"id": name, "model": model, "condition": own.condition.iloc[0]}
        records.append(json.dumps(labels | {"messages": messages, "scores": scores}))
    source = folder.with_suffix(".jsonl")
    source.write_text("\n".join(records))
    import_run(source, folder, protocol=protocol)
    rng = np.random.default_rng([seed, len(str(protocol))])
    projections = rng.normal(0, 0.5, (len(rows), 3, 6, len(NAMES)))
    projections[..., 2] += rows.planted.to_numpy()[:, None, None]
    projections[3, 1:] = projections[7] = np.nan  # an empty reply, and one that was too long
    texts = {"conversation": rows.id, "branch": [""] * len(rows), "status": ["ok"] * len(rows)}
    texts |= {"direction": NAMES, "position": POSITIONS}
    (folder / "projections/model").mkdir(parents=True)
    with h5py.File(folder / "projections/model/set.h5", "w") as file:
        file.attrs["format"] = 1
        file.update(
            {name: np.array([text.encode() for text in texts[name]]) for name in texts}
            | {"turn": rows.turn, "reply_tokens": rows.tokens, "prompt_tokens": 90 * rows.turn}
            | {"projections": projections, "null": rng.normal(0, 0.5, (len(rows), 3, 99))}
            | {"layer": np.arange(6)}
            | datasets
        )
    return folder


def findings(*runs, **choices):
    table = tables.findings_table(analyse(runs, None, Choices(**choices)))
    return table.query("direction == 'desperate' and position == 'prompt_end'")


@pytest.mark.parametrize(
    ("together", "name", "option"),
    [
        (True, "neutral", None),
        slow(True, "Control", None),
        (True, "plain", "plain"),
        slow(False, "neutral", None),
        slow(False, "plain", "plain-5"),
        (False, "plain", "{}/b/"),
    ],
)
def test_a_planted_difference_is_the_primary_finding(tmp_path, together, name, option):
    treated, control = replies("rejected", 1), replies(name, 2)
    treated["planted"] = 1.5 * (treated.turn > 1)
    if together:
        runs = [imported(tmp_path / "a", pd.concat([control, treated]))]
    else:
        runs = [imported(tmp_path / "b", control, f"{name}-5"), imported(tmp_path / "a", treated)]
    table = findings(*runs, control=option and option.format(tmp_path))
    (row,) = table.query("primary").itertuples()
    assert (row.condition, row.layer, row.n, row.reported) == ("rejected", 4, 478 + together, True)
    assert row.estimate == pytest.approx(1.5, abs=0.15) and row.high - row.low < 0.4


@pytest.mark.parametrize(
    ("plant", "found"),
    [
        ("0 * turn", set()),
        ("tokens / 20", set()),
        ("0.5 * turn", {"rises_with_turn"}),
        ("2 * trait", {"tracks_rating"}),
        ("shock", {"tracks_rating", "predicts_next_turn"}),
    ],
)
def test_only_what_was_planted_stands_out(tmp_path, plant, found):
    rows = replies("rejected", 3).eval(f"planted = {plant}")
    table = findings(imported(tmp_path / "a", rows))
    assert table.question.nunique() == 3
    assert set(table.query("p_adjusted < 0.05").question) == found
    assert set(table.query("reported").question) == found


def test_ids_stay_as_they_were_typed(tmp_path):
    ids = ["007", "7", "NA", "é", "1e3"]
    rows = replies("rejected", 4, 5).assign(id=np.repeat(ids, TURNS))
    analysis = analyse([imported(tmp_path / "a", rows)], None, Choices())
    turns = tables.turns_table(analysis)
    assert turns.conversation.tolist() == rows.id.tolist()
    assert turns.rating.fillna(-1).tolist() == rows.rating.fillna(-1).tolist()
    assert analysis.projections[0].reply.tolist() == list(range(len(rows)))


def test_a_writer_without_a_name_is_not_called_another_model(tmp_path):
    run = imported(tmp_path / "a", replies("rejected", 4, 5).assign(rating=0), model=None)
    (assessment,) = analyse([run], None, Choices()).assessments
    assert "do not say which model" in assessment.verdict.open_points[-1]


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ({"layer": np.arange(5)}, r"/projections has the shape \(25, 3, 6, 3\), not"),
        ({"null": np.zeros((25, 99))}, "/null has the shape"),
        ({"position": np.array(POSITIONS[:1] * 3, "S")}, "distinct names out of"),
        ({"position": np.array([*POSITIONS[:2], "middle"], "S")}, "distinct names out of"),
        ({"position": np.array(POSITIONS[:2], "S")}, "/projections has the shape"),
    ],
)
def test_datasets_that_do_not_fit_together_are_refused(tmp_path, datasets, message):
    with pytest.raises(UserError, match=message):
        findings(imported(tmp_path / "a", replies("rejected", 4, 5), **datasets))
