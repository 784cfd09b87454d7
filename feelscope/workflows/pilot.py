"""A pilot: the real study on its first few conversations, and then a measure of what is left.

Speeds on the device come from trials that store nothing, so a pilot that resumes measures the same
as one that did all the work. A second pilot sends no request twice.

- Generating is timed by a burst, which plays one turn in as many copies of the pilot's
  conversations as the study will have going at once.
- For reading, what-ifs and controls, the tokens are counted and a pass is timed.
- Judges and hosted models have each request's time and billed tokens recorded. The judges get all
  of the pilot's replies at once.
- Loading, checks and the report are timed as they are, and taken not to grow.

To count a new stage, add its `Cost` in `Piloting.forecast`.
"""

import logging
import math
import time
from contextlib import nullcontext, suppress
from dataclasses import replace

from feelscope.device import free_memory
from feelscope.engine.directions import Directions
from feelscope.errors import UserError
from feelscope.experiment.judges.judge import OFFLINE, JudgeOptions
from feelscope.experiment.studies.api_log import ApiLog
from feelscope.experiment.studies.burst import measure_sampling, steps_to_drain
from feelscope.experiment.studies.estimate import Asked, Preflight, bills
from feelscope.experiment.studies.folder import directions_file
from feelscope.experiment.studies.forecast import Cost, Forecast, spread_of
from feelscope.experiment.studies.node import bytes_to_come
from feelscope.experiment.studies.plan import PlannedRun
from feelscope.experiment.studies.prices import Bill
from feelscope.experiment.studies.study import Reference, Study, StudyModel
from feelscope.experiment.studies.workload import Workload
from feelscope.generation.hosted.client import CONCURRENCY, HostedBackend
from feelscope.generation.replicas import count_workers
from feelscope.ownership import require_own
from feelscope.transcripts.conversations import Conversation
from feelscope.workflows.pilot_reading import ReadingTrial
from feelscope.workflows.pipeline import Pipeline, Results
from feelscope.workflows.verify import Verification, verify

FOLDER = "pilot"
SHARE, FEWEST, MOST = 20, 2, 6  # a pilot plays one rollout in 20 of each run, within these bounds

log = logging.getLogger(__name__)


def pilot_rollouts(study: Study, loads: list[Workload]) -> list[int]:
    """How many rollouts of each run to play: a few, or up to a quarter to fill an API's queue."""
    replies = sum(load.typical.replies for load in loads)
    windows = [x.concurrency or CONCURRENCY for x in study.judges if x.judge.backend != OFFLINE]

    def count(run: PlannedRun) -> int:
        own, whole = sum(x.run.model is run.model for x in loads), run.plan.rollouts
        served = run.model.hosted * (run.model.rollout.concurrency or CONCURRENCY) / own
        filling = min(max(served, max(windows, default=0) / replies), whole / 4)
        return min(whole, max(FEWEST, min(MOST, math.ceil(whole / SHARE)), math.ceil(filling)))

    return [count(load.run) for load in loads]


def check_engines(study: Study) -> list[Verification]:
    """Check each reader's engine against transformers, on its own weights."""
    checked: dict[tuple[object, ...], Verification] = {}
    for reader in [*study.models, *filter(_can_be_had, study.references)]:
        ways = reader.project.engine_options | {"revision": reader.project.revision}
        if (which := (reader.weights, *ways.values())) in checked:
            continue
        log.info("Checking the engine on %s.", reader.weights)
        found = verify(model=reader.weights, **ways)
        free_memory()
        if not found.passed:
            raise UserError(
                f"The engine's numbers cannot be trusted for {found.setting}. Nothing was spent. "
                f"For the details, run: feelscope verify --model {reader.weights}"
                + f" --revision {ways['revision']}"
                * bool(ways["revision"])
            )
        checked[which] = found
    return list(checked.values())


def _can_be_had(reference: Reference) -> bool:
    """Whether a reference's weights can be had. A study goes on without an unnamed reference."""
    with suppress(UserError):
        bytes_to_come(reference.open())
        return True
    return False


class Piloting:
    """A pilot under way. Hold the folder's lock, call `play`, and then call `forecast`."""

    def __init__(self, found: Preflight, overwrite: bool) -> None:
        self.found, self._overwrite = found, overwrite  # its loads are renewed after each play
        require_own(requests := found.out / FOLDER / "requests.jsonl")
        self._apis = ApiLog(found.study, requests)
        self._counts = pilot_rollouts(found.study, found.loads)

    def play(self) -> Results:
        self._play(timed=True)
        if not all(map(self._apis.requests, bills(self.found))):
            # A study has been here before, and left nothing to time. The next few will do.
            pairs = zip(self.found.loads, self._counts, strict=True)
            self._counts = [min(x.run.plan.rollouts, x.done + count) for x, count in pairs]
            self._play(timed=True)
        return self._play()

    def forecast(self, host_seconds: float) -> Forecast:
        """Forecast the study. `host_seconds` are for the checks and the report, which recur."""
        started = time.perf_counter()
        self._play()  # with nothing to do, it takes as long as finding out what is done
        host_seconds += time.perf_counter() - started
        costs = [Cost("checks and report", "", "host", host_seconds)]
        study, loads = self.found.study, [x for x in self.found.loads if x.left]
        first_ends = []  # seconds until each model's first conversations can be judged
        for model in study.models:
            if own := [x for x in loads if x.run.model is model]:
                playing, first_end = (self._serving if model.hosted else self._sampling)(model, own)
                before = sum(x.seconds for x in costs if x.phase == "generating")
                first_ends.append(first_end + before * (not model.hosted))
                costs += playing
        due = bills(self.found)
        for asked, bill in due.items():
            if isinstance(asked, JudgeOptions):
                costs += self._judging(asked, bill.requests, min(first_ends, default=0.0))
        for reader in study.readers:
            costs += self._reading(reader, [x for x in loads if reader in x.unread])
        spread = spread_of([(x.left, list(map(_characters, x.sample))) for x in loads])
        measured = [self._measured(asked, bill) for asked, bill in due.items()]
        return Forecast([cost for cost in costs if cost.seconds], measured, spread)

    def _play(self, *, timed: bool = False) -> Results:
        """Play the pilot. Verdicts are asked for singly, since a batch may take a day. Begun
        replies are far shorter than those to come, so they wait until nothing is `timed`."""
        found, study = self.found, self.found.study
        small = replace(study, judges=[replace(judge, batch=False) for judge in study.judges])
        counts = dict(zip(found.runs, self._counts, strict=True))
        runs = [replace(run, plan=replace(run.plan, rollouts=n)) for run, n in counts.items()]
        with HostedBackend.watched_by(self._apis.note) if timed else nullcontext():
            results = Pipeline(small, runs, found.out, self._overwrite, timed).run()
        loads = [Workload(study, run, found.prices.tokens.reply, n) for run, n in counts.items()]
        self.found = replace(found, loads=loads)
        return results

    def _sampling(self, model: StudyModel, loads: list[Workload]) -> tuple[list[Cost], float]:
        """A local model's costs, and when its first conversations end."""
        log.info("Timing %s with a full queue.", model.name)
        replicas = count_workers(model.rollout.replicas(model.rollout.spec(model.name)))
        pace = measure_sampling(model, self.found.sizes[model], loads, replicas)
        free_memory()
        together = [x for x in loads if not x.run.swept]  # each swept run goes alone
        queues = [together, *([x] for x in loads if x.run.swept)]
        seconds = sum(pace.seconds(queue, replicas) for queue in queues)
        first_round = min(1, pace.rows * replicas / sum(x.left for x in loads))
        loading = Cost("loading to generate", model.name, "generating", pace.loading)
        playing = Cost("generating", model.name, "generating", seconds, grows=True)
        return [loading, playing], pace.loading + first_round * seconds

    def _serving(self, model: StudyModel, loads: list[Workload]) -> tuple[list[Cost], float]:
        """A hosted model's cost, and when its first conversations end."""
        turns = [x.typical.replies for x in loads for _ in range(x.left)]
        at_once = min(model.rollout.concurrency or CONCURRENCY, len(turns))
        each, _, _ = self._apis.means(model, at_once)
        seconds = each * steps_to_drain(sorted(turns, reverse=True), at_once)
        return [Cost("generating", model.name, "server", seconds, grows=True)], each * max(turns)

    def _judging(self, judge: JudgeOptions, requests: int, after: float) -> list[Cost]:
        if judge.batch:
            log.warning("The hours leave out the wait for %s's batches.", judge.name)
            return []
        at_once = min(judge.concurrency or CONCURRENCY, requests)
        each, _, _ = self._apis.means(judge, at_once)
        seconds = each * math.ceil(requests / at_once)
        return [Cost("judging", judge.judge.name, "judge", seconds, grows=True, after=after)]

    def _reading(self, reader: StudyModel, loads: list[Workload]) -> list[Cost]:
        if not (loads and (path := directions_file(reader, self.found.out)).exists()):
            return []
        log.info("Timing how fast %s reads.", reader.weights)
        costs = ReadingTrial(self.found.study, reader, Directions.load(path)).costs(loads)
        free_memory()
        return costs

    def _measured(self, asked: Asked, bill: Bill) -> Bill:
        _, sent, received = (round(bill.requests * x) for x in self._apis.means(asked))
        return replace(bill, input_tokens=sent, output_tokens=received)


def _characters(conversation: Conversation) -> int:
    return sum(x.characters for x in conversation.messages if x.role == "assistant")
