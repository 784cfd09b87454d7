"""The chart that sets thought beside answer."""

from feelscope.analysis.thoughts import PairedMeans, ThoughtsAndAnswers
from feelscope.reporting.charts.ratings import MEAN
from feelscope.reporting.figures.curves import Curve, Panel, draw_curves
from feelscope.reporting.figures.style import ANSWER, THOUGHT, Chart
from feelscope.reporting.words import reading_unit


def thought_chart(found: ThoughtsAndAnswers) -> Chart | None:
    read, cohort, panels = found.projection, found.cohort, []
    if read and found.readings:
        unit = f"“{read.direction}” at layer {read.layer} ({reading_unit(read)})"
        panels.append(Panel(f"The reading: {read.label}", "Turn", unit, _curves(found.readings)))
    if found.ratings:
        title, curves = f"The rating: {cohort.label}", _curves(found.ratings)
        panels.append(Panel(title, "Turn", MEAN, curves, reach=cohort.concept.threshold))
    return draw_curves(panels, 2) if panels else None


def _curves(paired: PairedMeans) -> list[Curve]:
    turns, means = list(paired.by_turn), paired.by_turn.values()
    return [
        Curve(f"Thought ({paired.thought})", turns, [x.thought for x in means], THOUGHT),
        Curve(f"Answer ({paired.answer})", turns, [x.answer for x in means], ANSWER),
    ]
