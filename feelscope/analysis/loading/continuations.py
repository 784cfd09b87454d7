"""Reading the replies that were begun for a model, with their ratings."""

from collections.abc import Iterator
from typing import NamedTuple

from feelscope.engine.identity import ModelId
from feelscope.experiment.concepts import Concept
from feelscope.experiment.continuations import History, histories
from feelscope.experiment.ratings import read_ratings
from feelscope.experiment.rollouts import ID_PREFIX
from feelscope.experiment.run import Run
from feelscope.settings import differences


class BegunReply(NamedTuple):
    speaker: ModelId
    conversation: str  # that it follows
    arm: str
    message: str
    opening: str
    text: str  # what the speaker added
    ratings: dict[str, int]  # by judge, with the offline one last


def load_continuations(run: Run, concept: Concept) -> list[BegunReply]:
    """Those of an edited conversation, or with other openings or wordings, are passed over."""
    if not run.continuations_folder.is_dir():
        return []
    return [
        found
        for history in histories(run, concept)
        for speaker in sorted(run.continuations_folder.iterdir())
        if (stored := Run(speaker / history.name)).settings_path.is_file()
        for found in _read(stored, history, concept)
    ]


def _read(stored: Run, history: History, concept: Concept) -> Iterator[BegunReply]:
    wanted = history.script("", 0).settings()
    if differences(stored.settings, {key: wanted[key] for key in ("continues", "sampling")}):
        return
    speaker = ModelId(stored.settings["model"], stored.settings.get("revision"))
    judges = [x for x in read_ratings(stored) if x.follows(concept.judged_by)]
    for conversation in stored.conversations():
        prompt = history.prompts[int(conversation.id.removeprefix(ID_PREFIX)) - 1]
        text = conversation.messages[-1].content.removeprefix(prompt.opening)
        place = conversation.id, stored.from_turn
        ratings = {x.judge: x.rated[place].rating for x in judges if place in x.rated}
        yield BegunReply(speaker, history.conversation.id, *prompt, text, ratings)
