from dataclasses import replace

import pytest
from click.testing import CliRunner

import feelscope
from feelscope.cli.main import main
from feelscope.engine.model import Model
from feelscope.kernels import gated_triton
from support.grids import slow


@pytest.mark.parametrize(("dtype", "kernels"), [slow("float32", "triton"), ("bfloat16", "torch")])
def test_a_sound_engine_passes(tiny, dtype, kernels):
    found = feelscope.verify(model=tiny("gemma4_moe"), dtype=dtype, kernels=kernels)
    assert found.passed and found.speed.tflops > 0
    assert [check.layer for check in found.layers] == [0, 1, 2, 3]
    assert bool(found.kernels) == (kernels == "triton")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_ignored_window_fails(tiny, monkeypatch, dtype):
    attend = Model._attend

    def faulty(self, normed, layer, attention, *rest):
        return attend(self, normed, layer, replace(attention, window=None), *rest)

    monkeypatch.setattr(Model, "_attend", faulty)
    result = CliRunner().invoke(main, ["verify", "--model", tiny("gemma3"), "--dtype", dtype])
    assert result.exit_code == 1 and result.stdout.count("FAILED") == 4
    assert "tokens/s" not in result.stdout


def test_a_wrong_kernel_fails_first(tiny, monkeypatch):
    sound = gated_triton.gated
    monkeypatch.setattr(gated_triton, "gated", lambda *args, **kw: sound(*args, **kw) * 1.01)
    words = ["verify", "--model", tiny("llama"), "--dtype=float32", "--kernels=triton"]
    result = CliRunner().invoke(main, words)
    assert result.exit_code == 1 and "--kernels torch" in result.stderr
    assert "layer" not in result.stdout.partition("\n")[2]
