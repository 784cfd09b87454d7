"""The benchmark of a probe's training plants states that the real command takes as kept."""

from bench.probe_training import keep_states, train, write_run


def test_the_planted_states_train_with_no_model(tmp_path):
    keep_states(run := write_run(tmp_path, 60), layers=3, hidden=16)
    found = train(run)
    assert found["peak GB"] > 0 and found["layer"] in range(3)
    assert (tmp_path / "probe.safetensors.csv").exists()
