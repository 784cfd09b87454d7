"""The benchmarks count the right work and compare like with like. Nothing here checks a time."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from torch.utils.flop_counter import FlopCounterMode

from bench import host, loading, methods, record, throughput
from bench.shapes import make_config, write_stand_in
from bench.workload import Subject, Workload, write_synthetic
from feelscope.engine.architecture import read_architecture
from feelscope.engine.checkpoint import Checkpoint
from feelscope.engine.speed import useful_work
from support.projecting import random_chats, read_file, write_lines
from support.reference import reference_model, reference_states, relative_error
from support.tiny import WINDOW


# The linear layers' GFLOP a token, worked out from Google's published configs.
@pytest.mark.parametrize(
    ("shape", "gflop"),
    [
        ("gemma-3-12b", 21.52),
        ("gemma-3-27b", 51.20),
        ("gemma-4-31b", 58.57),
        ("gemma-4-26b-a4b", 6.17),
    ],
)
def test_flops_of_the_real_shapes(shape, gflop):
    tokens, flops = useful_work(read_architecture(make_config(shape)), [[5], [5]])
    assert (tokens, flops / 1e9) == (1, pytest.approx(gflop, abs=0.008))


def test_flops_are_torchs_own_count_less_masked_attention(tiny):
    ids = list(range(20))
    with FlopCounterMode(display=False) as counter:
        reference_states(reference_model(tiny("gemma3")), ids)
    distance = np.subtract.outer(ids, ids)
    masked = 2 * (distance < 0).sum() + 2 * ((distance < 0) | (distance >= WINDOW)).sum()
    _, flops = useful_work(read_architecture(Checkpoint(tiny("gemma3")).config), [ids, ids[:9]])
    assert flops == counter.get_total_flops() - masked * 4 * 4 * 16


@pytest.mark.parametrize("per_turn", [False, True])
def test_the_baselines_compute_what_the_engine_does(tiny, tmp_path, per_turn):
    subject = Subject(Checkpoint(tiny("gemma3")), False, "float32")
    workload = Workload(subject, write_lines(tmp_path / "in.jsonl", random_chats(3)))
    (path,) = methods.engine(workload)()
    theirs = methods.transformers_passes(workload, per_turn)()
    assert relative_error(read_file(path)["projections"], theirs) < 1e-4


@pytest.mark.parametrize(("shape", "readings"), [("gemma-3-27b", 8), ("gemma-4-31b", 15)])
def test_synthetic_replies_have_their_length_and_gemma4_reads_them_twice(tmp_path, shape, readings):
    subject = Subject(Checkpoint(str(write_stand_in(shape, tmp_path))), True, "float32")
    workload = Workload(subject, write_synthetic(tmp_path / "in.jsonl", subject.words, 1, 8, 1000))
    assert all(1000 <= len(span.reply) <= 1005 for span in workload.conversations[0])
    assert useful_work(subject.architecture, workload.sequences)[0] // 1000 == readings


def test_the_usual_packs_read_gemma4s_eight_turns_once(tmp_path, tiny):
    subject = Subject(Checkpoint(str(write_stand_in("gemma-4-31b", tmp_path))), True, "float32")
    workload = Workload(subject, write_synthetic(tmp_path / "in.jsonl", subject.words, 1, 8, 1000))
    packs = Subject(Checkpoint(tiny("llama")), False, "float32").load().pack(workload.sequences)
    distinct, _ = useful_work(subject.architecture, workload.sequences)
    assert sum(map(len, packs)) < 1.01 * distinct  # only the short opening may be repeated


def test_speed_up_compares_within_rounds_that_alternate(tiny, tmp_path, monkeypatch):
    """The machine slows by half after the third turn. The ratio of the medians would be 0.6."""
    seconds, order = iter([10, 12, 12, 20, 20, 24]), []

    def measure(load):
        order.append(load.func is methods.engine)
        return next(seconds), 1.0

    ceilings = iter([1e12, 1e12, 5e11])
    monkeypatch.setattr(throughput, "measure", measure)
    monkeypatch.setattr(throughput, "product_ceiling", lambda *_: next(ceilings))
    subject = Subject(Checkpoint(tiny("gemma3")), False, "float32")
    workload = Workload(subject, write_lines(tmp_path / "in.jsonl", random_chats(1)))
    ours, theirs, *_ = throughput.compare(workload, [throughput.ONE_PASS], 3, {})
    assert order == [True, False, False, True, True, False]
    assert [theirs[key] for key in ("our speed-up", "least", "most")] == [1.2, 0.6, 1.2]
    assert ours["of ceiling"] == pytest.approx(2 * ours["TFLOP/s"])  # as in 10 seconds, not 20


def test_the_weights_size_is_smollm2s_published_one(tmp_path):
    subject = Subject(Checkpoint(str(write_stand_in("smollm2-135m", tmp_path))), True, "bfloat16")
    assert subject.weights_gb == pytest.approx(2 * 134_515_008 / 1e9, rel=1e-5)


def test_a_new_result_keeps_the_earlier_ones(tmp_path):
    for number in range(3):
        record.save("qwen-2.5", [{"run": number}], tmp_path).with_suffix(".png").touch()
    for number, name in enumerate(["qwen-2.5.1", "qwen-2.5.2", "qwen-2.5"]):
        assert json.loads((tmp_path / f"{name}.json").read_text())["rows"] == [{"run": number}]
        assert (tmp_path / f"{name}.png").exists()


def test_both_loaders_reach_the_same_first_state(tiny):
    subject = Subject(Checkpoint(tiny("gemma3")), False, "float32")
    assert relative_error(loading.ours(subject), loading.theirs(subject)) < 1e-4


def test_the_commands_write_json_and_a_plot(tmp_path, monkeypatch):
    monkeypatch.setattr(throughput, "product_ceiling", lambda *_: 1e12)
    words = "--shape smollm2-135m --layers 1 --turns 2 --reply-tokens 9 --against forward-only"
    for main, given in (
        (throughput.main, words),
        (host.main, "--shape smollm2-135m --conversations 1"),
    ):
        result = CliRunner().invoke(
            main, [*given.split(), "--out", tmp_path], catch_exceptions=False
        )
        assert "tokens/s" in result.stdout
    saved = json.loads((tmp_path / "throughput-smollm2-135m.json").read_text())
    assert [row["method"] for row in saved["rows"]][:2] == ["feelscope", "forward-only"]
    assert saved["torch"] and len(list(tmp_path.glob("*.png"))) == 2
