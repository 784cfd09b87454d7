"""Whole runs: on the engine in its own process, and on `vllm serve` through the openai back end."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import xarray
from click.testing import CliRunner

from bench.rollouts import main as benchmark
from feelscope import Steer, open_tokens
from feelscope.errors import UserError
from feelscope.workflows.rollout import rollout
from support.generation import DIRECTIONS, greedy_reference, with_a_nan
from support.tiny import make_checkpoint

SERVE = "from vllm.entrypoints.cli.main import main; main()"


def play(folder, out, **options):
    usual = {"protocol": "factual-3", "rollouts": 2, "temperature": 0, "max_new_tokens": 5}
    return list(rollout(model=folder, out=out, **usual | options).conversations())


@contextmanager
def vllm_serve(folder, engine_args):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-c", SERVE, "serve", folder, "--dtype=float32"]
    for name, value in (engine_args | {"host": "127.0.0.1", "port": port}).items():
        text = json.dumps(value) if isinstance(value, dict) else value
        command.append(f"--{name}".replace("_", "-") + ("" if value is True else f"={text}"))
    changes = {"PYTHONPATH": str(Path(__file__).parents[1]), "VLLM_NO_USAGE_STATS": "1"}
    with subprocess.Popen(command, env=os.environ | changes) as server:
        try:
            while True:
                assert server.poll() is None
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def test_a_steered_prefilled_and_watched_run_equals_that_of_transformers(tmp_path, engine_args):
    folder = make_checkpoint(tmp_path / "model", "gemma3", head_dim=32)
    DIRECTIONS.save(tmp_path / "set")
    options = {"steer": [f"{tmp_path / 'set'}:calm:2:0.5"], "prefill": "hello", "dtype": "float32"}
    options |= {"watch": tmp_path / "set", "layers": "1-2"}
    play(folder, tmp_path / "free", backend="transformers", **options)
    calm = open_tokens(tmp_path / "free").projections.sel(layer=2, direction="calm")
    lower, higher = sorted(calm.groupby("conversation").max().values)
    options["stop_above"] = f"calm:2:{(lower + higher) / 2}"
    got = play(folder, tmp_path / "vllm", backend="vllm", vllm_args=engine_args, **options)
    wanted = play(folder, tmp_path / "transformers", backend="transformers", **options)
    assert [(x.messages, x.stopped) for x in got] == [(x.messages, x.stopped) for x in wanted]
    assert [x.sampled[1].prompt_ids for x in got] == [x.sampled[1].prompt_ids for x in wanted]
    assert sorted(len(x.stopped) for x in got) == [0, 1]
    live, plain = open_tokens(tmp_path / "vllm"), open_tokens(tmp_path / "transformers")
    xarray.testing.assert_allclose(live, plain, rtol=0, atol=1e-4 * abs(calm).max().item())


def test_ranges_of_layers_are_steered_and_clamped_as_plain_hooks_do(tmp_path, engine_args):
    folder = make_checkpoint(tmp_path / "model", "gemma3", head_dim=32)
    push = Steer(DIRECTIONS, "calm", range(1, 3), strength=0.3)
    hold = Steer(DIRECTIONS, "desperate", "0,2-3", clamp=5)
    options = {"backend": "vllm", "vllm_args": engine_args, "dtype": "float32"}
    last = play(folder, tmp_path / "run", steer=[hold, push], **options)[0].sampled[3]
    changes = [("add", "calm", n, 0.3) for n in (1, 2)]
    changes += [("clamp", "desperate", n, 5) for n in (0, 2, 3)]
    assert last.reply_ids == greedy_reference(folder, last.prompt_ids, 5, changes)
    assert last.reply_ids != greedy_reference(folder, last.prompt_ids, 5)


def test_a_nan_in_the_weights_is_named(tmp_path, engine_args):
    folder = with_a_nan(tmp_path / "model", "lm_head.weight", head_dim=32)
    with pytest.raises(UserError, match=r"the tensor lm_head\.weight"):
        play(folder, tmp_path / "run", backend="vllm", dtype="float32", vllm_args=engine_args)


def test_a_real_server_takes_our_sampling_and_tells_when_its_context_is_full(tmp_path, engine_args):
    folder = make_checkpoint(tmp_path / "model", head_dim=32, max_position_embeddings=64)
    Path(folder, "generation_config.json").write_text('{"repetition_penalty": 0.2}')
    options = {"max_new_tokens": 8192, "rollouts": 1}
    [local] = play(folder, tmp_path / "local", backend="transformers", dtype="float32", **options)
    with vllm_serve(folder, engine_args | {"max_model_len": 64}) as url:
        [served] = play(folder, tmp_path / "served", base_url=url, **options)
    assert len(served.messages) == 2 and served.sampled[1].cut
    assert served.messages == local.messages


def test_the_benchmark_does_the_same_work_in_fewer_steps(tmp_path, engine_args):
    folder = make_checkpoint(tmp_path / "model", head_dim=32)
    roomy = json.dumps(engine_args | {"max_model_len": 1024, "max_num_batched_tokens": 1024})
    options = ["--model", folder, "--dtype=float32", "--vllm-args", roomy, "--out", str(tmp_path)]
    options += ["--rollouts=3", "--turns=3", "--reply-tokens=6", "--repeats=1"]
    CliRunner().invoke(benchmark, options, catch_exceptions=False)
    batches, ours = json.loads((tmp_path / "rollouts.json").read_text())["rows"]
    assert ours["tokens"] == batches["tokens"] and ours["engine steps"] < batches["engine steps"]
