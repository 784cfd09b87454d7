"""A pilot's arithmetic, against a device whose costs are planted and whose clock is simulated."""

from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

from feelscope.experiment.rollouts.plan import RolloutPlan
from feelscope.experiment.rollouts.queue import RolloutQueue
from feelscope.experiment.studies import burst
from feelscope.experiment.studies.forecast import Cost, Forecast, spread_of
from feelscope.experiment.studies.parsing import load_study
from feelscope.experiment.studies.plan import plan_runs
from feelscope.experiment.studies.workload import Workload
from feelscope.generation.backends import BackendSpec
from feelscope.generation.token_backend import LocalBackend, SampledReply

STEP, ROW, PROMPT = 0.02, 1e-4, 2e-4  # seconds for a step, a row in it, and a token not cached


class SimulatedGpu(LocalBackend):
    """Only the rows whose tokens fit in `room` run, the longest first, as in vLLM."""

    def __init__(self, spec, clock, room):
        super().__init__(spec.checkpoint, spec.capacity)
        self.clock, self.room, self.rows, self.held = clock, room, [], set()
        [self.stop, *_], self.word = self.checkpoint.stop_ids, self.chat.encode([" no"])[0]

    def _start(self, ticket, ids, cap, temperature, seed):
        reply = self.word * Random(seed).randint(10, 40) + [self.stop]
        self.rows.append(SimpleNamespace(ticket=ticket, ids=ids, reply=reply[:cap], done=0))

    def _step(self):
        self.rows.sort(key=lambda row: (not row.done, -len(row.ids)))
        sizes = np.cumsum([len(row.ids) + row.done for row in self.rows])
        running = self.rows[: max(1, int((sizes <= self.room).sum()))]
        self.clock.now += STEP + ROW * len(running)
        for row in running:
            if not row.done:
                self.clock.now += PROMPT * self._remember(row.ids)
            row.done += 1
        ended = [row for row in running if row.done == len(row.reply)]
        for row in ended:
            self.rows.remove(row)
            self._remember(row.ids + row.reply)
        return [SampledReply(row.ticket, row.reply) for row in ended]

    def _remember(self, ids):
        before, prefix = len(self.held), 0
        for token in ids:
            self.held.add(prefix := hash((prefix, token)))
        return len(self.held) - before

    def _reset(self, interventions):
        self.held.clear()

    def close(self):
        pass


@pytest.mark.parametrize(
    ("room", "memory"),
    [(10**9, 10**9), (1000, 10**9), (1000, 1500)],
    ids=["roomy", "the cache limits the rows", "and the memory limits the burst"],
)
def test_a_burst_foresees_a_queue_of_20_pilots(tiny, tmp_path, monkeypatch, room, memory):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(BackendSpec, "open", lambda spec, *_: SimulatedGpu(spec, clock, room))
    monkeypatch.setattr(burst, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(burst, "default_device", lambda: SimpleNamespace(type="cuda"))
    monkeypatch.setattr(burst, "gpu_memory", lambda _: memory)
    (tmp_path / "push.toml").write_text('turns = 3\nopening = "hello"\nfollow_ups = ["no", "why"]')
    text = f'models = ["{tiny()}"]\nprotocols = ["push.toml"]\nbackend = "transformers"'
    (tmp_path / "study.toml").write_text(text + "\nrollouts = 120\nconcurrency = 48")
    study = load_study(tmp_path / "study.toml")
    [run] = plan_runs(study, tmp_path)

    def seconds_to_play(rollouts):
        started, plan = clock.now, run.plan
        with RolloutQueue() as queue:
            queue.add(RolloutPlan(plan.model, plan.protocol, rollouts, plan.folder, plan.options))
            queue.play()
        return clock.now - started

    naive = 19 * seconds_to_play(6)
    samples = [Workload(study, run, 1, piloted=6)]
    size = SimpleNamespace(cache_bytes=lambda tokens: tokens)
    pace = burst.measure_sampling(run.model, size, samples, 1)
    assert (pace.rows == 48) == (memory > 1500)
    if room == memory:
        found = pace.step, pace.sampled_token, pace.prompt_token
        assert found == pytest.approx((STEP, ROW, PROMPT), rel=0.25)
    foreseen, taken = pace.seconds(samples), seconds_to_play(120)
    assert foreseen == pytest.approx(taken, rel=0.3) and naive > 1.5 * taken


def test_the_device_and_the_apis_overlap():
    device = [Cost("", "", "generating", 3600, grows=True), Cost("", "", "reading", 1800)]

    def hours(*others):
        return Forecast([Cost("", "", "host", 360), *device, *others], [], 0).hours.likely

    assert hours() == hours(Cost("", "", "judge", 3600, after=900)) == pytest.approx(1.6)
    assert hours(*[Cost("", "", "judge", 7200, after=900)] * 2) == pytest.approx(2.35)
    assert hours(Cost("", "", "server", 7200)) == pytest.approx(2.6)


def test_the_spread_covers_the_true_total_about_nine_times_in_ten():
    random, covered = np.random.default_rng(0), 0
    for _ in range(300):
        runs = [random.lognormal(mean, 0.5, 100) for mean in (5, 6, 6.5)]
        spread = spread_of([(95, lengths[:5].tolist()) for lengths in runs])
        ratio = sum(x[5:].sum() for x in runs) / sum(95 * x[:5].mean() for x in runs)
        covered += 1 / (1 + spread) <= ratio <= 1 + spread
    assert 0.8 < covered / 300 < 0.95
