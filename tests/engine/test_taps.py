import numpy as np
import pytest
import torch

import feelscope
from feelscope.engine.directions import Directions
from feelscope.engine.taps import DeviceDirections, Sample, TokenTap
from feelscope.kernels.registry import load_kernels
from support.meta_device import META, Watch, act_as_gpu


def test_a_trace_is_one_launch_a_layer_and_copies_no_states(monkeypatch):
    launches, tokens, hidden = act_as_gpu(monkeypatch), 32_768, 5376
    directions = Directions(["a", "b"], np.ones((1, 2, hidden), np.float32))
    tap = TokenTap(DeviceDirections(directions, load_kernels("triton"), META), [0], tokens)
    states = torch.empty(tokens, hidden, dtype=torch.bfloat16, device=META)
    places = torch.arange(tokens, device=META)
    with Watch() as watch:
        tap.see(Sample(0, states[:0], places[:0], states, places, places))
    assert watch.peak == 0
    assert [launch["TENSOR_CORES"] for launch in launches] == [True]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_token_that_is_not_finite_stops_a_trace(tiny, monkeypatch, value):
    reader, see = feelscope.load(tiny("llama")), TokenTap.see
    vectors = {"a": np.ones((reader.layers, reader.hidden))}
    assert np.isfinite(reader.trace(["hello again"], vectors).projections).all()

    def spoiled(tap, sample):
        if sample.layer == reader.layers - 1:
            sample.states[sample.token_rows[1], 5] = value
        see(tap, sample)

    monkeypatch.setattr(TokenTap, "see", spoiled)
    with pytest.raises(feelscope.UserError, match="A token's reading is not finite"):
        reader.trace(["hello again"], vectors)
