"""The parts of watching in vLLM that need no vLLM: its arguments, the handover and the check."""

import os
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from feelscope.errors import UserError
from feelscope.generation.vllm import watched
from feelscope.generation.vllm.backend import VllmBackend
from feelscope.generation.vllm.check import PARTS, expected_readings
from feelscope.generation.watching import Watch
from feelscope.models.checkpoint import Checkpoint
from support.generation import DIRECTIONS
from support.reference import reference_model, reference_states
from support.tiny import make_checkpoint

WATCH = Watch(DIRECTIONS, [0, 2])


@pytest.mark.parametrize(
    ("family", "own", "cause"),
    [
        ("mistral", {}, "cannot watch.*mistral.*--backend transformers"),
        ("llama", {"scheduler_cls": "mine.Scheduler"}, "scheduler_cls of your own"),
    ],
)
def test_what_cannot_be_watched_is_refused_before_vllm_starts(tiny, family, own, cause):
    with pytest.raises(UserError, match=cause):
        VllmBackend(
            Checkpoint(tiny(family)), "float32", concurrency=1, engine_args=own, watch=WATCH
        )


def test_the_layers_join_the_users_own_config_and_key_the_compile_cache(tiny):
    own = {"additional_config": {"mine": 1}, "worker_cls": "mine.Worker"}
    arguments = watched.watched_arguments(own, Checkpoint(tiny("llama")), WATCH)
    assert arguments["additional_config"] == {"mine": 1, "feelscope_layers": [0, 2]}
    assert arguments["worker_cls"] == "mine.Worker" and own["additional_config"] == {"mine": 1}


def test_a_child_can_read_the_watch_only_while_it_is_handed_over():
    with watched.handed_over(WATCH) as key:
        watch, same = watched.received()
        assert (watch.directions.hash, watch.layers, same) == (DIRECTIONS.hash, [0, 2], key)
        assert key.encode() in subprocess.check_output(f'cat "${watched.HANDOVER}"', shell=True)
    assert watched.HANDOVER not in os.environ


@pytest.fixture(scope="module")
def check_and_truth(tiny):
    """The check of a model in bfloat16, and its text's readings by transformers in float32."""
    check = expected_readings(Checkpoint(tiny("gemma3")), "bfloat16", WATCH)
    states = reference_states(reference_model(tiny("gemma3")), check.prompt + check.answer).numpy()
    centred = states[:, len(check.prompt) :] - DIRECTIONS.center[:, None]
    return check, np.einsum("lth,lkh->tlk", centred, DIRECTIONS.directions)[:, WATCH.layers]


def verify(check, truth, fault, dtype=torch.float32, weights=None, cache="auto"):
    outputs = (
        SimpleNamespace(token_ids=check.answer[x], routed_experts=fault(truth[x]), stop_reason=None)
        for x in PARTS
    )
    model = SimpleNamespace(dtype=dtype, quantization=weights)
    config = SimpleNamespace(model_config=model, cache_config=SimpleNamespace(cache_dtype=cache))
    check.verify(list(outputs), config)


@pytest.mark.parametrize("own", [{"dtype": torch.bfloat16}, {"weights": "fp8"}, {"cache": "fp8"}])
def test_the_tolerance_follows_vllms_own_options(check_and_truth, own):
    check, truth = check_and_truth
    check = replace(check, dtype="float32", expected=truth)
    error = 0.2 * truth.std(axis=0)
    verify(check, truth, lambda x: x + error, **own)
    with pytest.raises(UserError, match="fail their check"):
        verify(check, truth, lambda x: x + error)
    with pytest.raises(UserError, match="fail their check"):
        verify(check, truth, lambda x: np.roll(x, 1, axis=0), **own)


def test_a_model_with_no_chat_template_can_be_checked(tmp_path):
    folder = make_checkpoint(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    assert expected_readings(Checkpoint(folder), "float32", WATCH).expected.shape == (29, 2, 2)


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: np.roll(x, 1, axis=0),  # a step late
        lambda x: x[:1].repeat(len(x), axis=0),  # never written again
        lambda x: x[:, ::-1],  # the wrong layers
        lambda x: np.concatenate([x[:16], 0 * x[16:]]),  # only once a request is alone in its step
        lambda x: x * np.nan,
        lambda x: None,
    ],
)
def test_the_check_allows_for_rounding_and_for_no_fault(check_and_truth, fault):
    verify(*check_and_truth, lambda x: x)
    with pytest.raises(UserError, match="live readings fail their check"):
        verify(*check_and_truth, fault)
