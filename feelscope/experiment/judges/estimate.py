"""What judging would cost, worked out without a key or a request."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from feelscope.experiment.judges.judge import DEFAULT_JUDGE, MAX_TOKENS, OFFLINE, Judge
from feelscope.experiment.judges.question import Question
from feelscope.experiment.judges.rubric import DEFAULT_RUBRIC, load_rubric

# Claude's tokenizer is not public, so tokens are guessed from length. Prose runs at about four
# bytes a token and arithmetic at under two.
BYTES_PER_TOKEN = 2.5


@dataclass(frozen=True)
class Estimate:
    requests: int
    input_tokens: int

    @property
    def max_output_tokens(self) -> int:
        return self.requests * MAX_TOKENS


def estimate(judge: Judge, questions: Iterable[Question]) -> Estimate:
    if judge.backend == OFFLINE:
        return Estimate(0, 0)
    sizes = [_tokens(judge.rubric.prompt + question.message) for question in questions]
    return Estimate(len(sizes), sum(sizes))


def estimate_planned(
    replies: int,
    reply_tokens: int,
    *,
    judge: str = DEFAULT_JUDGE,
    rubric: str | Path = DEFAULT_RUBRIC,
) -> Estimate:
    """For replies not yet written, of `reply_tokens` each. A rubric's context is not counted."""
    if judge == OFFLINE:
        return Estimate(0, 0)
    return Estimate(replies, replies * (reply_tokens + _tokens(load_rubric(rubric).prompt)))


def _tokens(text: str) -> int:
    return round(len(text.encode()) / BYTES_PER_TOKEN)
