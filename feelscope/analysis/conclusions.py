"""From runs to findings and one verdict a model.

`loading/` reads the runs into tables, and the rest are pure functions. `pairing.py` finds the
controls, `results.py` runs the tests, `words.py` hears the second witness, and `assessment.py`
gathers the evidence for each verdict.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from feelscope.analysis.assessment import Assessment, assess, choose
from feelscope.analysis.calibration import Tally
from feelscope.analysis.cohort import Cohort
from feelscope.analysis.loading.choices import Choices
from feelscope.analysis.loading.runs import LoadedRuns, load_runs
from feelscope.analysis.pairing import pair
from feelscope.analysis.results import AnalysedProjection, run_tests
from feelscope.analysis.statistics.findings import Correction, list_findings
from feelscope.analysis.sweeps import DoseResponse, find_sweeps
from feelscope.analysis.thoughts import ThoughtsAndAnswers, compare_thoughts
from feelscope.experiment.concepts import DISTRESS
from feelscope.models.identity import ModelId
from feelscope.progress import progress


@dataclass(frozen=True)
class Analysis:
    choices: Choices
    cohorts: list[Cohort]
    projections: list[AnalysedProjection]
    assessments: list[Assessment]
    calibrations: list[Tally]  # the user's, and then the shipped ones

    def calibration_of(self, assessment: Assessment) -> Tally | None:
        """The calibration of the assessed model against the same reference, if there is one."""
        read = assessment.projection
        if not (read and read.own and (reference := read.baseline.reference)):
            return None
        # Compare whole names, because a fine-tune's folder is often named after its base.
        current = (x for x in self.calibrations[::-1] if x.current)
        known = {(ModelId(x.model).key, ModelId(x.reference).key): x for x in current}
        return known.get((ModelId(read.file.source).key, ModelId(reference.source).key))

    def is_calibrated_test(self, projection: AnalysedProjection) -> bool:
        if self.choices.concept != DISTRESS or projection.baseline.unlike_default:
            return False
        branches = projection.cohort.branches
        return branches is not None and DISTRESS.has_its_arms_in(branches)

    def projection_of(self, cohort: Cohort) -> AnalysedProjection | None:
        """The projection that stands for a cohort: that of a verdict, or else the model's own."""
        return next(iter(self._best_first(cohort)), None)

    @cached_property
    def sweeps(self) -> list[DoseResponse]:
        return find_sweeps(self.cohorts)

    @cached_property
    def thoughts(self) -> dict[Cohort, ThoughtsAndAnswers]:
        """Thought beside answer for each cohort with thoughts, the verdicts' own cohorts first."""
        judged = [assessment.cohort for assessment in self.assessments]
        cohorts = sorted(self.cohorts, key=lambda cohort: cohort not in judged)
        return {x: found for x in cohorts if (found := compare_thoughts(x, self._best_first(x)))}

    def _best_first(self, cohort: Cohort) -> list[AnalysedProjection]:
        judged = [x.projection for x in self.assessments if x.projection]
        shown = {(x.cohort, x.file) for y in judged for x in (y, y.pairing.control) if x}
        found = [x for x in self.projections if x.cohort is cohort]
        return sorted(found, key=lambda x: (x.cohort, x.file) not in shown)


def analyse(runs: Sequence[Path], judge: str | None, choices: Choices) -> Analysis:
    return conclude(load_runs(runs, judge, choices))


def conclude(loaded: LoadedRuns) -> Analysis:
    """Pair, test and decide. It reads no file, and changes nothing that it is given."""
    choices, cohorts, tested = loaded.choices, loaded.cohorts, []
    with progress("Testing", len(loaded.projections)) as advance:
        for projection in loaded.projections:
            tested.append(run_tests(projection, pair(projection, loaded), choices))
            advance()
    models = dict.fromkeys(cohort.identity for cohort in cohorts)
    groups = [[cohort for cohort in cohorts if cohort.identity == model] for model in models]
    judged = [choose(group, tested, choices)[1] for group in groups]
    correction = Correction(x.questions for x in tested)

    def with_findings(read: AnalysedProjection) -> AnalysedProjection:
        against = read.pairing.against if read in judged and read.can_be_primary(choices) else None
        declared = read.direction, against, choices.concept.expected
        return replace(read, findings=list_findings(read.questions, correction, *declared))

    tested = list(map(with_findings, tested))
    assessments = [assess(group, tested, choices) for group in groups]
    return Analysis(choices, cohorts, tested, assessments, loaded.calibrations)
