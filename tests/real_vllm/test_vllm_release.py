"""What the scheduler releases, for each way in which a reply can end. No engine is started."""

import numpy as np
import pytest

from feelscope.engine.pooling import MEAN
from feelscope.generation.vllm.watched import crossing_in, stop_reason_of
from feelscope.generation.watching import Limit, UnreadableToken, Watch
from support.generation import DIRECTIONS

EACH, WHOLE = Limit("calm", 0, 2.5), Limit("calm", 0, 1.2, MEAN)
pytestmark = pytest.mark.usefixtures("engine_args")  # which must be the first to import vllm


def held_reply(cap=9, limit=None):
    from feelscope.generation.vllm.scheduler import HeldReply

    return HeldReply(Watch(DIRECTIONS, [0], (limit,) if limit else ()).gate(), cap)


def output(token, ending=None, **fields):
    from vllm.v1.engine import EngineCoreOutput, FinishReason

    reason = ending and FinishReason[ending]
    return EngineCoreOutput("a", [token], new_logprobs=token, finish_reason=reason, **fields)


def play(tokens, ending, cap=9, limit=None):
    """Sample these tokens, each of which reads as its own id, and give what is released."""
    reply, released = held_reply(cap, limit), []
    for number, (before, token) in enumerate(zip([99, *tokens], tokens, strict=False), 1):
        new = output(token, ending if number == len(tokens) else None)
        released += reply.release(new, np.full((1, 2), before, np.float32))
        if released and released[-1].finished:
            return released
    raise AssertionError("The reply never ended.")


@pytest.mark.parametrize(
    ("played", "ids", "reason", "crossed"),
    [
        (([1, 2, 0], "STOP"), [1, 2, 0], "stop", None),
        (([0], "STOP", 9, WHOLE), [0], "stop", None),
        (([1, 2, 3], "LENGTH", 2, EACH), [1, 2], "length", None),
        (([1, 2, 0], "STOP", 2), [1, 2], "length", None),  # the token past the cap is a stop token
        (([1, 2], "LENGTH"), [1], "length", None),  # the context is full
        (([1], "LENGTH"), [], "length", None),
        (([1, 1, 1], "REPETITION"), [1, 1], "repetition", None),
        (([1, 3, 1, 1], "LENGTH", 9, EACH), [1, 3], "abort", (1, 3.0)),
        (([1, 3, 0], "STOP", 9, EACH), [1, 3], "abort", (1, 3.0)),
        (([2, 1, 0], "STOP", 9, WHOLE), [2, 1, 0], "stop", None),  # the front end judges a mean
        (([2, 1, 5], "LENGTH", 2, WHOLE), [2, 1], "length", None),
    ],
)
def test_each_token_but_a_stop_token_goes_out_with_its_own_reading(played, ids, reason, crossed):
    released = play(*played)
    assert [token for x in released for token in x.new_token_ids] == ids
    assert [x.new_logprobs for x in released if x.new_token_ids] == ids
    read = [x.routed_experts[0, 0, 0] for x in released if x.routed_experts is not None]
    assert read == [token for token in ids if token]
    assert [str(x.finish_reason) for x in released if x.finished] == [reason]
    crossing = crossing_in(released[-1])
    assert (crossing and (crossing.token, crossing.reading)) == crossed


def test_a_stop_string_cannot_pose_as_a_crossing():
    reason = stop_reason_of(crossing_in(play([3, 0], "STOP", 9, EACH)[-1]))
    assert crossing_in(output(1, "STOP", stop_reason=reason)) is None


@pytest.mark.parametrize("reading", [None, np.full((1, 2), np.nan)])
def test_a_token_with_no_finite_reading_is_not_released(reading):
    reply = held_reply()
    assert reply.release(output(1), None) == []
    with pytest.raises(UnreadableToken):
        reply.release(output(2), reading)
