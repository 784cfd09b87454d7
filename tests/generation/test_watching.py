from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from feelscope.engine.directions import Directions
from feelscope.engine.pooling import POOLINGS, pool
from feelscope.errors import UserError
from feelscope.generation.watching import Limit, watch_of

SET = Directions(["calm", "a:b"], np.ones((3, 2, 4), "f4"), layers=[1, 2, 5], primary_layer=2)
PROBE = replace(
    SET,
    slope=np.full((3, 2), 2, "f4"),
    intercept=np.full((3, 2), -1, "f4"),
    threshold=np.array([0.2, 50], "f4"),
    pooling="peak",
    window=4,
)


def test_the_peak_is_the_highest_rolling_mean():
    values = np.random.default_rng(0).normal(size=(200, 3))
    rolling = pd.DataFrame(values).rolling(10).mean()
    score, end = pool(values, "peak", 10)
    np.testing.assert_allclose(score, rolling.max())
    assert end.tolist() == rolling.idxmax().tolist()
    np.testing.assert_allclose(pool(values[:6], "peak", 10)[0], values[:6].mean(0))


@pytest.mark.parametrize("pooling", POOLINGS)
def test_a_probe_stops_just_the_replies_that_it_would_flag(pooling):
    probe, random, stopped = replace(PROBE, pooling=pooling), np.random.default_rng(1), 0
    watch = watch_of(probe)
    for _ in range(200):
        readings = random.normal(0.3, 1, size=(random.integers(1, 12), 3, 2)).astype("f4")
        gate, cut = watch.gate(), random.integers(0, 5)
        crossing = gate.feed(readings[:cut]) or gate.feed(readings[cut:])
        crossing = crossing or gate.finish(len(readings))
        scores = probe.logits(pool(readings[:, 1], pooling, 4)[0], 2)
        assert (crossing is not None) == (scores > probe.threshold).any()
        stopped += crossing is not None
    assert 20 < stopped < 180


def test_the_first_token_over_a_limit_is_named():
    readings = np.zeros((9, 1, 2), "f4")
    readings[[2, 4, 7], 0, 1] = 3, 3.5, 9
    crossing = watch_of(SET, 5, "a:b:5:3").gate().feed(readings)
    assert crossing == ("a:b", 5, 4, 3.5, 3.0, "token")


def test_a_reading_that_is_no_number_passes_no_gate():
    with pytest.raises(UserError, match="not finite"):
        watch_of(SET, 5, {"calm": 1}).gate().feed(np.full((1, 1, 2), np.nan))


def test_limits_find_their_layers():
    assert watch_of(SET, 5, {"calm": 1}).limits == (Limit("calm", 5, 1),)
    assert watch_of(SET, None, {"calm": 1}).limits == (Limit("calm", 2, 1),)
    assert watch_of(SET, 1, {("calm", 5): 1}).layers == [1, 5]
    assert watch_of(PROBE, 5, {"calm": 1}).limits[1] == Limit("a:b", 2, 25.5, "peak", 4)
    assert watch_of(PROBE, stop_above=False).limits == ()


@pytest.mark.parametrize(
    ("layers", "limit", "message"),
    [
        (None, {"glad": 1}, "no 'glad'"),
        (None, {"calm": float("nan")}, "finite"),
        (None, "calm:3.0", "NAME:LAYER:READING"),
        (None, 3.0, "NAME:LAYER:READING"),
        (None, "calm:3:1", "no layer 3"),
        ([1, 5], {"calm": 1}, "which layer"),
    ],
)
def test_a_limit_that_could_never_hold_is_refused(layers, limit, message):
    with pytest.raises(UserError, match=message):
        watch_of(SET, layers, limit)


def test_a_probes_file_keeps_how_it_scores(tmp_path):
    PROBE.save(path := tmp_path / "probe.safetensors")
    assert watch_of(path).limits == watch_of(PROBE).limits
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    save_file(load_file(path), path, metadata | {"window": "5"})
    with pytest.raises(UserError, match="damaged"):
        Directions.load(path)
