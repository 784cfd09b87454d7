import json
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

from bench import kernels
from bench.by_kernel import time_by_kernel
from bench.kernels import main, real_shape, useful_flops
from bench.peers import peers
from feelscope.kernels.cases import Heads, Shape, branching_forest, cases
from feelscope.kernels.registry import load_kernels
from feelscope.kernels.selfcheck import SMALL, worst_row
from support.kernel_checks import Forest
from support.tuning import CANDIDATES, bench_with_set_times


@pytest.mark.parametrize(
    ("flags", "name", "kernel"),
    [([], "kernels", "experts"), (["--cpu-attention"], "cpu-attention", "attention")],
)
def test_a_smoke_run_is_saved_under_a_name_that_says_so(tmp_path, monkeypatch, flags, name, kernel):
    # Each call is made, and given a set time: ours 1 ms and the baseline's 4.
    def seconds(call, _):
        call()
        return (
            1e-3
            if "triton" in [getattr(x, "name", "") for x in getattr(call, "args", ())]
            else 4e-3
        )

    def both(calls, _):
        forest, sdpa = (call() for call in calls.values())
        torch.testing.assert_close(forest, sdpa[0].transpose(0, 1).flatten(1), atol=1e-4, rtol=1e-4)
        return {"forest": 1e-3, "sdpa": 4e-3}

    monkeypatch.setattr("bench.kernels.call_seconds", seconds)
    monkeypatch.setattr("bench.kernels.cpu_seconds", both)
    result = CliRunner().invoke(main, ["--smoke", "--out", str(tmp_path), *flags])
    assert result.exit_code == 0, result.output
    record = json.loads((tmp_path / f"{name}-smoke.json").read_text())
    assert torch.__version__.startswith(record["torch"])  # a GPU's build adds its CUDA version
    timed = [row for row in record["rows"] if kernel in row["name"] and "speedup" in row]
    assert {row["speedup"] for row in timed} == {4}
    if not flags:
        found = [row for row in record["rows"] if "peer_ms" in row]
        assert [(x["peer_ms"], x["tuned_ms"]) for x in found] == [(4, 1)] * 2
        assert sum(row.get("share", 0) for row in record["rows"]) == pytest.approx(1)
        assert record["rows"][-1]["times a read"] > 0


def test_a_peer_does_our_kernels_work_or_is_recorded_as_failed(device):
    shape = Shape(hidden=16, mlp=16, attention=(Heads(heads=4, kv_heads=2, dim=64),))
    given, ours = (shape, branching_forest(60, device), torch.bfloat16), load_kernels("torch")
    _, flash, product = peers(*given)
    assert worst_row(flash.call().transpose(1, 2).reshape(60, -1), flash.case.run(ours)) < 0.02
    assert worst_row(ours.gated(product.call(), shape.activation), product.case.run(ours)) == 0
    rows = list(kernels.peer_rows("tiny", *given, ours))
    assert ["failed" in row for row in rows[1:]] == [False, False]
    assert "failed" in rows[0] or device.type == "cuda"  # a CPU has no cuDNN


def test_time_by_kernel_counts_each_kernels_calls(device):
    x = torch.ones(64, 64, device=device)
    *rows, _ = time_by_kernel(lambda: [x.cos(), x.sin(), x.sin(), x.sin()], device)
    for name, calls in ("cos", 1), ("sin", 3):
        assert [row["calls"] for row in rows if name in row["kernel"]] == [calls]


def test_candidates_are_timed_and_saved_before_the_run_ends(tmp_path, monkeypatch):
    def stopped(*_):
        raise KeyboardInterrupt

    bench_with_set_times(monkeypatch, tmp_path / "cache").times = [3, 1, 2]
    heads = Heads(heads=1, kv_heads=1, dim=16)
    monkeypatch.setattr(kernels, "SMALL", Shape(hidden=16, mlp=16, attention=(heads,)))
    monkeypatch.setattr(kernels, "cases", stopped)
    result = CliRunner().invoke(main, ["--smoke", "--dtype", "float32", "--out", str(tmp_path)])
    assert result.exit_code == 1
    _, *rows = json.loads((tmp_path / "kernels-smoke.json").read_text())["rows"]
    assert [row["tile"] for row in rows] == list(map(str, CANDIDATES))
    assert [row["chosen"] for row in rows] == ["no", "yes", "no"]
    assert all(row["triton_ms"] > 0 and row["error"] < 1e-5 for row in rows)


@pytest.mark.slow
def test_triton_is_not_imported_before_smoke_can_choose_the_interpreter():
    script = "import sys, bench.kernels; assert 'triton' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_interpreter_is_not_timed(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    result = CliRunner().invoke(main, ["--out", str(tmp_path)])
    assert result.exit_code == 1
    assert "needs a GPU" in result.output
    assert not list(tmp_path.iterdir())


def test_only_visible_pairs_count_as_work():
    forest = Forest([(0, 90), (30, 50)])
    found = cases(SMALL, forest.mask("cpu"), torch.float32)
    case = next(case for case in found if case.kernel == "attention")
    assert useful_flops(case) == 4 * 2 * 32 * forest.visible(40).sum()


def test_the_shapes_are_the_published_ones():
    shape = real_shape("gemma-4-26b-a4b")
    assert (shape.hidden, shape.experts, shape.expert_width, shape.top_k) == (2816, 128, 704, 8)
    assert shape.attention == (
        Heads(heads=16, kv_heads=8, dim=256, window=1024, norm_v=True),
        Heads(heads=16, kv_heads=2, dim=512, norm_v=True, v_is_k=True),
    )
