"""A trained probe guards a real model as it writes."""

import json

import pytest

import feelscope
from feelscope.resources import DATA
from support.projecting import chat

SIDES = ("negative", "positive")


def shipped(name):
    lines = (DATA / "concepts" / f"distress.{name}.jsonl").read_text("utf-8").splitlines()
    return [json.loads(line) for line in lines]


@pytest.mark.hub
@pytest.mark.slow
def test_a_probe_stops_a_model_steered_into_distress_and_lets_calm_replies_through(smollm2):
    reader, pairs = feelscope.load(smollm2, dtype="float32"), shipped("pairs")[::2]
    chats = [chat(f"{n}{x}", pair["user"], pair[x]) for n, pair in enumerate(pairs) for x in SIDES]
    usual = reader.generate([x["user"] for x in shipped("pairs")[1::2]], 20).conversations
    probe = reader.probe(
        chats, [0, 1] * len(pairs), control=usual, fpr=0.05, pooling="peak", layers=20
    )
    # The vector and the questions come from texts that the probe has not seen.
    others = [{x: row[x] for x in ("user", *SIDES)} for row in shipped("controls")]
    found = reader.build([row | {"name": "distress"} for row in others])
    push = feelscope.Steer(found, "distress", layers=range(15, 20), strength=0.3)
    questions = [row["user"] for row in others]
    calm = reader.generate(questions, 20, watch=probe)
    steered = reader.generate(questions, 20, watch=probe, steer=push)
    assert len(questions) == 20 and sum(calm.stopped) <= 3 and sum(steered.stopped) >= 17
