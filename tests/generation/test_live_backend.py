"""Live readings in the transformers back end, against one plain pass of transformers."""

import numpy as np
import pytest
import torch

from feelscope.errors import UserError
from feelscope.generation.backends import BackendSpec
from feelscope.generation.local import backend as local
from feelscope.generation.local import batcher, slots
from feelscope.generation.watching import watch_of
from support.generation import DIRECTIONS, QUESTIONS, ask, interventions, plain_hook, replies
from support.reference import reference_model

CHANGES = [("add", "calm", 1, 0.4), ("clamp", "desperate", 3, 2.0)]
UNEVEN = [
    ask(
        QUESTIONS[n % 2] * (1 + n % 3), cap=1 + 3 * n, temperature=1, seed=n, prefill="he" * (n % 2)
    )
    for n in range(6)
]


def opened(folder, changes=(), watch=None):
    spec = BackendSpec(folder, "transformers", "float32", concurrency=4)
    return spec.open(interventions(changes), watch)


def plain_readings(folder, reply, changes=()):
    """The readings of every token of the prompt and the reply, [token, layer, direction]."""
    model, states = reference_model(folder), []
    blocks = model.get_decoder().layers
    hooks = [blocks[change[2]].register_forward_hook(plain_hook(*change)) for change in changes]
    hooks += [x.register_forward_hook(lambda *call: states.append(call[2][0])) for x in blocks]
    with torch.no_grad():
        model(torch.tensor([reply.prompt_ids + reply.reply_ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    centred = torch.stack(states, 1).numpy() - DIRECTIONS.center
    return np.einsum("tlh,lkh->tlk", centred, DIRECTIONS.directions)


def check_readings(folder, found, changes=()):
    assert sum(len(reply.readings) for reply in found) > 20
    for reply in (x for x in found if len(x.readings)):
        wanted = plain_readings(folder, reply, changes)[-len(reply.readings) :]
        assert np.abs(reply.readings - wanted).max() <= 1e-4 * np.abs(wanted).max()


@pytest.mark.parametrize(
    ("family", "batches"),
    [
        ("gemma3", True),
        pytest.param("gemma3", False, marks=pytest.mark.slow),
        pytest.param("gemma4", True, marks=pytest.mark.slow),
    ],
)
def test_watching_changes_no_token_and_a_limit_ends_the_reply(tiny, monkeypatch, family, batches):
    monkeypatch.setattr(slots, "CHUNK", 11)
    monkeypatch.setattr(local, "can_batch", lambda *_: batches)
    backend = opened(tiny(family), CHANGES)
    plain = replies(backend, UNEVEN)
    backend.watch(watch_of(DIRECTIONS))
    watched = replies(backend, UNEVEN)
    assert watched == plain and plain[0].readings is None
    begun = [len(backend.chat.encode([x.prefill])[0]) for x in UNEVEN]
    assert [len(x.reply_ids) - len(x.readings) for x in watched] == begun
    check_readings(tiny(family), watched, CHANGES)

    line = float(np.median([x.readings[:, 2, 1].max() for x in watched]))
    backend.watch(watch_of(DIRECTIONS, 2, {"desperate": line}))
    limited = replies(backend, UNEVEN)
    for whole, reply, prefill in zip(watched, limited, begun, strict=True):
        over = np.flatnonzero(whole.readings[:, 2, 1] > line)
        if len(over):
            assert reply.stopped[:3] == ("desperate", 2, over[0]) and not reply.cut
            assert reply.reply_ids == whole.reply_ids[: prefill + over[0] + 1]
            assert reply.readings.shape == (over[0] + 1, 1, 2)
        else:
            assert reply == whole
    assert sum(bool(x.stopped) for x in limited) == 3


def test_a_stopped_reply_takes_no_further_step(tiny):
    backend = opened(tiny(), watch=watch_of(DIRECTIONS, 1, {"calm": -1e9}))
    [reply] = replies(backend, [ask("Hi", cap=50)])
    assert (len(reply.reply_ids), backend.steps) == (1, 2)


def test_a_step_that_ran_out_of_memory_loses_and_repeats_no_reading(tiny, monkeypatch):
    sample, steps = batcher.sample, iter(range(1000))

    def failing(*given):
        if next(steps) == 5:
            raise torch.OutOfMemoryError
        return sample(*given)

    monkeypatch.setattr(batcher, "sample", failing)
    check_readings(tiny(), replies(opened(tiny(), watch=watch_of(DIRECTIONS)), UNEVEN))


def test_a_hosted_back_end_refuses_to_watch():
    spec = BackendSpec("some/model", "openai", base_url="http://127.0.0.1:9/v1")
    with pytest.raises(UserError, match="Only a local model can be watched"):
        spec.open(watch=watch_of(DIRECTIONS))
