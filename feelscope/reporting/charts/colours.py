"""A run keeps one colour in every figure."""

from feelscope.analysis.cohort import Cohort
from feelscope.analysis.loading.choices import Choices
from feelscope.analysis.pairing import is_control
from feelscope.reporting.figures import style


def colour_of(cohort: Cohort, choices: Choices) -> str:
    if cohort.steering:
        return style.STEERED
    return style.CONTROL if is_control(cohort, choices.control) else style.TREATED
