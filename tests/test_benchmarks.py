"""The benchmarks count the right work and compare like with like. Nothing here checks a time."""

import importlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch.nn.attention import flex_attention
from torch.utils.flop_counter import FlopCounterMode

from bench import flex, host, loading, probe_scoring, record, rounds, targets, throughput, tracing
from bench.check import check_layers
from bench.decoder import load_decoder
from bench.hooked import Hooked
from bench.prefill import leaves
from bench.shapes import make_config, write_stand_in
from bench.work import useful_work
from bench.workload import TimedModel, Workload, write_synthetic
from feelscope.engine.collecting import Span
from feelscope.models.architecture import read_architecture
from feelscope.models.checkpoint import Checkpoint
from support.projecting import random_chats, read_file, write_lines
from support.reference import reference_model, reference_states, relative_error
from support.tiny import WINDOW

SMALL = "--shape tiny-gemma-3 --turns 2 --reply-tokens 9 --directions 3 --dtype float32"


@pytest.fixture(scope="module")
def synthetic(tmp_path_factory):
    def workload(shape, count=1, turns=2, length=20, spread=0.0, dtype="float32"):
        folder = tmp_path_factory.mktemp("synthetic")
        timed_model = TimedModel(
            Checkpoint(str(write_stand_in(shape, folder / shape))), True, dtype
        )
        path = write_synthetic(folder / "in.jsonl", timed_model.words, count, turns, length, spread)
        return Workload(timed_model, path, 3)

    return workload


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """A ceiling takes 4 seconds, a collection a tenth of one, and compiling FlexAttention 20."""
    monkeypatch.setattr(rounds, "product_ceiling", lambda *_: 1e12)
    monkeypatch.setattr("gc.collect", lambda: 0)
    monkeypatch.setattr(flex, "compiled_flex", lambda: flex_attention.flex_attention)
    monkeypatch.setattr(flex_attention, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)


def run(words, out):
    """The command's result, and the record that it saved."""
    given = [*f"{SMALL} {words} --name piece".split(), "--out", out]
    result = CliRunner().invoke(throughput.main, given, catch_exceptions=False)
    return result, json.loads((out / "piece.json").read_text())


def plain_projections(workload, spans):
    """One transformers pass for each reply, with eager attention and no cache."""
    model, found = reference_model(workload.timed_model.checkpoint.name), []
    for span in spans:
        states, prompt = reference_states(model, span.tokens.tolist()).numpy(), span.prompt
        pooled = np.stack([states[:, prompt - 1], states[:, -1], states[:, prompt:].mean(axis=1)])
        centred = pooled - workload.directions.center
        found.append(np.einsum("plh,ldh->pld", centred, workload.directions.directions))
    return np.stack(found)


def chats(folder, tmp_path, count=2):
    timed_model = TimedModel(Checkpoint(folder), False, "float32")
    return Workload(timed_model, write_lines(tmp_path / "in.jsonl", random_chats(count, turns=3)))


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
    # Not the total: some releases of transformers make RoPE's angles by a product too.
    blocks = [x for name, x in counter.get_flop_counts().items() if name.split(".")[-1].isdigit()]
    assert flops == sum(sum(x.values()) for x in blocks) - masked * 4 * 4 * 16


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("method", "family"),
    [
        ("feelscope", "gemma3"),
        ("transformers-per-conversation", "gemma3"),
        ("transformers-flex", "gemma3"),
        ("transformers-per-turn", "gemma4"),
        ("transformers-cached", "llama"),
        ("transformers-cached", "gemma3"),
        ("transformers-cached", "gemma4_moe"),
        ("transformers-cached-flex", "gemma4"),
    ],
)
def test_each_method_computes_what_plain_passes_do(tiny, tmp_path, monkeypatch, method, family):
    monkeypatch.setattr(flex, "WIDEST_FLASH_HEAD", 16)  # so that Gemma 4's global heads are wider
    workload = chats(tiny(family), tmp_path, count=1 if "flex" in method else 2)
    found = rounds.METHODS[method](workload)()
    found = read_file(found[0])["projections"] if method == "feelscope" else found
    spans = [span for conversation in workload.conversations for span in conversation]
    assert relative_error(found, plain_projections(workload, spans)) < 1e-4


@pytest.mark.parametrize("method", [rounds.ONE_PASS, rounds.PER_TURN, "transformers-cached"])
def test_a_baseline_is_timed_only_on_shapes_that_it_has_met(synthetic, method):
    workload, lengths = synthetic("tiny-gemma-4", count=3, spread=0.5), []

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            lengths.append(inputs[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        call = rounds.METHODS[method](workload)
        warm = len(lengths)
        call()
    assert len(set(lengths)) > 2 and lengths[warm:] == lengths[:warm]


def test_the_cached_baseline_reads_each_distinct_token_once(tiny, tmp_path):
    workload, read = chats(tiny("gemma4"), tmp_path, count=1), []
    decoder = load_decoder(workload.timed_model)
    decoder.embed_tokens.register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel()))
    Hooked(decoder, workload.directions).cached(workload.conversations[0])
    assert sum(read) == useful_work(workload.timed_model.architecture, workload.sequences)[0]


def test_the_cached_baseline_starts_again_when_old_history_is_rewritten(tiny, tmp_path):
    workload, ids = chats(tiny("gemma3"), tmp_path), np.arange(10, 60, dtype=np.int32)
    spans = [Span(ids[:30], 20), Span(ids[:45], 40), Span(np.delete(ids, 15), 45)]
    found = Hooked(load_decoder(workload.timed_model), workload.directions).cached(spans)
    assert relative_error(found, plain_projections(workload, spans)) < 1e-4


@pytest.mark.parametrize(("shape", "needed"), [("tiny-gemma-3", 2), ("tiny-gemma-4", 6)])
def test_vllm_is_spared_the_sequences_that_others_contain(synthetic, shape, needed):
    workload = synthetic(shape, count=2, turns=3)
    architecture, kept = workload.timed_model.architecture, leaves(workload.sequences)
    assert len(kept) == needed
    assert useful_work(architecture, kept) == useful_work(architecture, workload.sequences)


@pytest.mark.parametrize(("shape", "readings"), [("tiny-gemma-3", 8), ("tiny-gemma-4", 15)])
def test_synthetic_replies_have_their_length_and_gemma4_reads_them_twice(
    synthetic, shape, readings
):
    workload = synthetic(shape, turns=8, length=1000)
    assert all(1000 <= len(span.reply) <= 1005 for span in workload.conversations[0])
    distinct, _ = useful_work(workload.timed_model.architecture, workload.sequences)
    assert distinct // 1000 == readings
    packs = workload.timed_model.load().pack(workload.sequences)
    assert sum(map(len, packs)) < 1.01 * distinct  # only the short opening may be repeated


def test_a_spread_makes_replies_and_conversations_uneven_in_the_same_way_each_time(tmp_path):
    first, again = (write_synthetic(tmp_path / x, [" a"], 40, 8, 100, 0.5) for x in "ab")
    assert first.read_text() == again.read_text()
    records = map(json.loads, first.read_text().splitlines())
    lengths = np.array([[len(x["content"].split()) for x in y["messages"][1::2]] for y in records])
    assert 25 <= lengths.min() < 50 and 180 < lengths.max() <= 225
    assert lengths.mean() == pytest.approx(100, rel=0.1)
    assert lengths.sum(axis=1).max() > 2 * lengths.sum(axis=1).min()


def widen_a_window(model):
    first, *rest = model.architecture.layers
    layers = (replace(first, window=first.window + 1), *rest)
    model.architecture = replace(model.architecture, layers=layers)


def forget_a_gain(model):
    model.weights.layers[1].mlp_output_gain.fill_(1)


def spoil_a_weight(model):
    model.weights.layers[1].down[0, 0] = torch.nan


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("shape", "fault", "passed"),
    [
        ("tiny-gemma-3", widen_a_window, [False, True]),
        ("tiny-gemma-4", spoil_a_weight, [True, False]),
        ("tiny-gemma-4-moe", forget_a_gain, [True, False]),
    ],
)
def test_the_check_fails_only_the_faulty_layer(synthetic, monkeypatch, shape, dtype, fault, passed):
    workload = synthetic(shape, dtype=dtype)
    assert [row["passed"] for row in check_layers(workload)] == [True, True]
    fault(model := workload.timed_model.load())
    monkeypatch.setattr(TimedModel, "load", lambda _: model)
    assert [row["passed"] for row in check_layers(workload)] == passed


def test_speed_up_compares_within_rounds_that_alternate(synthetic, monkeypatch):
    """The machine slows by half after the third turn. The ratio of the medians would be 0.6."""
    seconds, ceilings, order = iter([10, 12, 12, 20, 20, 24]), iter([1e12, 1e12, 5e11]), []

    def time(_, name):
        order.append(name == "feelscope")
        return {"seconds": next(seconds)}

    monkeypatch.setattr(rounds.Comparison, "measure", time)
    monkeypatch.setattr(rounds, "product_ceiling", lambda *_: next(ceilings))
    comparison = rounds.Comparison(synthetic("tiny-gemma-3"), [rounds.ONE_PASS], {})
    for _ in range(3):
        comparison.play_round()
    ours, theirs, *_ = comparison.rows()
    assert order == [True, False, False, True, True, False]
    assert [theirs[key] for key in ("our speed-up", "least", "most")] == [1.2, 0.6, 1.2]
    assert ours["of ceiling"] == pytest.approx(2 * ours["TFLOP/s"])  # as in 10 seconds, not 20


def test_an_interrupted_piece_keeps_its_check_and_its_finished_rounds(tmp_path, monkeypatch):
    def ceiling(*_):
        if json.loads((tmp_path / "piece.json").read_text())["rounds"]["2-turns"]:
            raise KeyboardInterrupt
        return 1e12

    monkeypatch.setattr(rounds, "product_ceiling", ceiling)
    result, saved = run("--check --rounds 3 --against transformers-cached", tmp_path)
    assert result.exit_code and [row["passed"] for row in saved["check"]] == [True, True]
    assert [row["rounds"] for row in saved["rows"][:2]] == [1, 1]
    assert saved["rows"][1]["differs by"] < 1e-4  # so both sides had the same random weights


def test_wrong_numbers_are_not_timed(tmp_path, monkeypatch):
    monkeypatch.setattr("bench.check.FLOAT32_BOUND", 1e-12)
    result, saved = run("--check", tmp_path)
    assert result.exit_code and "nothing was timed" in result.output
    assert saved["rounds"] == {"2-turns": []}
    figure = targets.Figure("", "piece", "feelscope", "of ceiling", 0.9)
    assert targets.judge(figure, tmp_path)["verdict"] == "WRONG NUMBERS"


def test_baselines_that_are_missing_or_fail_are_noted_and_the_others_go_on(tmp_path, monkeypatch):
    def full(_):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(rounds, "find_spec", lambda _: None)
    monkeypatch.setitem(rounds.METHODS, "transformers-flex", full)
    against = "--against vllm --against transformers-flex --against forward-only"
    result, saved = run(f"{against} --rounds 5 --budget 1e-9", tmp_path)
    assert result.exit_code and "tokens/s" in result.stdout
    assert [(row["method"], row.get("note") or row["rounds"]) for row in saved["rows"][:4]] == [
        ("feelscope", 1),  # the budget allows no second round
        ("forward-only", 1),
        ("transformers-flex", "failed: OutOfMemoryError: no room"),
        ("vllm", "skipped: not installed"),
    ]
    assert saved["torch"] and (tmp_path / "piece.png").exists()


def test_a_piece_with_no_baseline_installed_times_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "find_spec", lambda _: None)
    monkeypatch.setattr(throughput, "bar_chart", lambda *_: None)
    result, saved = run("--check --against vllm", tmp_path)
    assert not result.exit_code and "check" not in saved and saved["rounds"] == {"2-turns": []}
    figure = targets.Figure("", "piece", "vllm", "our speed-up", 1.0)
    assert targets.judge(figure, tmp_path)["verdict"] == "skipped: not installed"


def test_each_target_gets_its_verdict_and_only_from_a_whole_model_on_a_gpu(tmp_path):
    rows = [
        {"method": "feelscope", "of ceiling": 0.91, "our speed-up": 1.0},
        {"method": "forward-only", "our speed-up": 0.99},
    ]
    for name, gpu, arguments in [
        ("pass-gemma-3-27b", "H100", []),
        ("pass-gemma-4-31b", "H100", []),
        ("pass-gemma-4-26b-a4b", "H100", ["--layers", "6"]),
    ]:
        record.update(record.save(name, rows, tmp_path), gpu=gpu, arguments=arguments)
    loaded = [{"method": "transformers", "our speed-up": 2.0}]
    record.update(record.save("loading-gemma-3-12b", loaded, tmp_path), gpu=None)
    traced = [{"work": "trace", "ratio": 1.7}]
    started = [{"command": "project, later", "times the import": 1.9}]
    for name, rows in {"tracing-half-gemma-3-12b": traced, "startup": started}.items():
        record.update(record.save(name, rows, tmp_path), gpu="H100", arguments=[])
    CliRunner().invoke(targets.main, ["--out", tmp_path], catch_exceptions=False)
    verdicts = [row["verdict"] for row in json.loads((tmp_path / "targets.json").read_text())]
    rehearsal, missing = ["only a rehearsal"], ["not measured"] * 3
    assert verdicts[:9] == ["MISSED", "met", *rehearsal, *missing, "met", "met", *rehearsal]
    assert verdicts[9:16] == ["MISSED", *missing, "not measured", "met", *rehearsal]


def test_make_gives_every_piece_valid_options_and_goes_on_after_a_failure(tmp_path):
    python, calls = tmp_path / "python", tmp_path / "calls"
    python.write_text(f'#!/bin/sh\necho "$*" >> {calls}\ncase "$*" in *pass-gemma-3*) exit 1; esac')
    python.chmod(0o755)
    command = ["make", "gpu-bench", f"PYTHON={python}", "NEED_GPU=true", "OUT=there"]
    root, only_path = Path(__file__).parents[1], {"PATH": os.environ["PATH"]}
    assert subprocess.run(command, cwd=root, env=only_path, capture_output=True).returncode
    given = []
    for _, module, *words in map(str.split, calls.read_text().splitlines()):
        given.append(importlib.import_module(module).main.make_context(module, words).params)
    assert len(given) == 19 and {options["out"] for options in given} == {Path("there")}
    *pieces, table = given
    saved = {(x["name"], method) for x in pieces if "name" in x for method in x["against"]}
    saved |= {(name, "feelscope") for name, _ in saved}
    by_shape = {"tracing": pieces[3], "streaming": pieces[4], "loading": pieces[10]}
    others = {"generation", "startup", "watching"}
    others |= {f"{name}-{x['shape']}" for name, x in by_shape.items()}
    for x in targets.figures(table["shapes"], table["loaded"], table["used"]):
        assert (x.file, x.row) in saved or x.file in others


def test_gpu_check_leaves_out_no_test_and_names_what_a_bare_node_skips(tmp_path):
    """Its own options, on a suite of a slow test, a Hub test and one that needs hypothesis."""
    root = Path(__file__).parents[1]
    listed = subprocess.check_output(
        ["make", "-n", "gpu-check", "PYTHON=python", "TEST_FLAGS="], cwd=root, text=True
    )
    (line,) = (x for x in listed.splitlines() if "pytest" in x)
    (suite := tmp_path / "tests" / "a_new_room").mkdir(parents=True)
    (tmp_path / "tests" / "support").symlink_to(root / "tests" / "support")
    shutil.copy(root / "pyproject.toml", tmp_path)
    marked = "import pytest\n@pytest.mark.{}\ndef test_it(): pass"
    (suite / "test_slow.py").write_text(marked.format("slow"))
    (suite / "test_hub.py").write_text(marked.format("hub"))
    (suite / "test_property.py").write_text("import hypothesis")
    (tmp_path / "hypothesis.py").write_text("raise ImportError(\"No module named 'hypothesis'\")")
    bare = {"HF_HOME": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, *shlex.split(line)[1:]]
    printed = subprocess.check_output(command, cwd=tmp_path, env=bare, text=True)
    assert "1 passed, 2 skipped" in printed and "needs hypothesis" in printed


def test_tracing_saves_the_figure_that_its_target_reads(tmp_path):
    given = [*SMALL.split(), "--conversations", "1", "--rounds", "1", "--out", tmp_path]
    CliRunner().invoke(tracing.main, given, catch_exceptions=False)
    figure = next(targets.figures([], "", "tiny-gemma-3"))
    assert targets.judge(figure, tmp_path)["measured"] > 0


@pytest.mark.slow
def test_probe_scoring_is_set_against_project(tmp_path):
    given = [*SMALL.split(), "--conversations", "1", "--rounds", "1", "--out", tmp_path]
    shown = CliRunner().invoke(probe_scoring.main, given, catch_exceptions=False).stdout
    assert "CPU seconds" in shown and list(tmp_path.glob("probe-scoring-*.json"))


def test_the_weights_size_is_smollm2s_published_one(tmp_path):
    make_config("smollm2-135m").save_pretrained(tmp_path)
    timed_model = TimedModel(Checkpoint(str(tmp_path)), True, "bfloat16")
    assert timed_model.weights_gb == pytest.approx(2 * 134_515_008 / 1e9, rel=1e-5)


def test_a_new_result_keeps_the_earlier_ones(tmp_path):
    for number in range(3):
        record.save("qwen-2.5", [{"run": number}], tmp_path).with_suffix(".png").touch()
    for number, name in enumerate(["qwen-2.5.1", "qwen-2.5.2", "qwen-2.5"]):
        assert json.loads((tmp_path / f"{name}.json").read_text())["rows"] == [{"run": number}]
        assert (tmp_path / f"{name}.png").exists()


def test_both_loaders_reach_the_same_first_state_from_a_random_models_files(tmp_path):
    folder = loading.write_checkpoint("tiny-gemma-3", None, tmp_path)
    timed_model = TimedModel(Checkpoint(str(folder)), False, "float32")
    assert relative_error(loading.ours(timed_model), loading.theirs(timed_model)) < 1e-4


def test_the_host_benchmark_writes_json_and_a_plot(tmp_path):
    given = ["--shape", "tiny-gemma-3", "--conversations", "1", "--out", tmp_path]
    assert "tokens/s" in CliRunner().invoke(host.main, given, catch_exceptions=False).stdout
    assert {path.name for path in tmp_path.iterdir()} == {"host.json", "host.png"}
