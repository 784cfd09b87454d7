"""A run's ratings: one folder for each judge and rubric, under RUN/ratings/."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any
from urllib.parse import quote

from feelscope.errors import UserError
from feelscope.experiment.judges.judge import IMPORTED, OFFLINE
from feelscope.experiment.judges.rubric import DEFAULT_RUBRIC, REPLY, Question, Rubric, questions
from feelscope.experiment.judges.verdict import Verdict, parse_verdict, verdict_on
from feelscope.files import Journal, read_stored, write_json
from feelscope.generation.base import Failure, Outcome, Reply
from feelscope.generation.replies import as_message
from feelscope.models.identity import public_name
from feelscope.ownership import require_own
from feelscope.settings import require_format
from feelscope.store.run import Run
from feelscope.transcripts.conversations import Conversation

FORMAT = 1
_FORMS = [{"key", *(part.name for part in fields(Verdict))}, {"key", "unparsed"}, {"key", "failed"}]

Place = tuple[str, int]  # conversation id, turn
Answer = tuple[Question, Outcome | Verdict]  # a model's outcome, or the offline judge's verdict


@dataclass(frozen=True)
class Ratings:
    """What one judge said under one rubric. A reply is in at most one of the collections."""

    judge: str
    rubric: str = DEFAULT_RUBRIC
    rates_frustration: bool = True
    rated: dict[Place, Verdict] = field(default_factory=dict)
    unparsed: dict[Place, str] = field(default_factory=dict)  # the judge's answer
    failed: dict[Place, str] = field(default_factory=dict)  # why none came
    rates: str = REPLY  # or the thought
    skipped: set[Place] = field(default_factory=set)  # replies that lack that part, or were stopped
    prompt: str = ""  # of the rubric
    stopped: set[Place] = field(default_factory=set)  # these are among the skipped

    def follows(self, rubric: Rubric) -> bool:
        """Whether these ratings are under a rubric. Its text decides, and not its name."""
        if rubric.rates_frustration:
            return self.rates_frustration
        return (self.prompt, self.rates) == (rubric.prompt, rubric.rates)

    @property
    def approximate(self) -> bool:
        return self.judge == OFFLINE

    @property
    def label(self) -> str:
        """The judge's name, for people to read."""
        return f"{self.judge} (approximation)" if self.approximate else public_name(self.judge)

    @property
    def counts(self) -> str:
        """How the replies fared, in words."""
        flagged = sum(not verdict.evidence_found for verdict in self.rated.values())
        note = f" ({flagged:,} with evidence that is not in the reply)" if flagged else ""
        left_out = f"{len(self.unparsed):,} unparsed, {len(self.failed):,} failed"
        if self.stopped:
            left_out += f", {len(self.stopped):,} stopped and so not rated"
        if lacking := self.skipped - self.stopped:
            part = "answer" if self.rates == REPLY else self.rates
            left_out += f", {len(lacking):,} with no {part} to rate"
        return f"{len(self.rated):,} rated{note}, {left_out}"


class RatingStore:
    """One judge's folder. Hold `exclusive(store.folder)` while writing."""

    def __init__(self, run: Run, folder: Path) -> None:
        self.run, self.folder = run, folder
        self.settings_path = folder / "judge.json"
        self.verdicts = Journal(folder / "verdicts.jsonl")
        self.batches = Journal(folder / "batches.jsonl")
        self.overwriting = folder / "overwriting"  # exists until an --overwrite has been finished

    @classmethod
    def named(cls, run: Run, judge: str) -> "RatingStore":
        return cls(run, run.ratings_folder / quote(judge, safe="+"))

    def settings(self) -> dict[str, Any]:
        remedy = "Restore it, or delete its folder and judge the run again."
        settings = read_stored(self.settings_path, remedy)
        require_format(settings.get("format"), FORMAT, self.settings_path)
        return settings

    def start(self, settings: dict[str, Any]) -> None:
        """Empty the store. The old verdicts go first, so they are never read as the new judge's."""
        require_own(self.settings_path, self.verdicts.path, self.batches.path, self.overwriting)
        self.verdicts.path.unlink(missing_ok=True)
        self.batches.path.unlink(missing_ok=True)
        self.write_settings(settings)

    def write_settings(self, settings: dict[str, Any]) -> None:
        write_json(self.settings_path, {"format": FORMAT} | settings)

    def paid_for(self) -> set[str]:
        """The keys of the questions that have had an answer, whether or not it parsed."""
        return {record["key"] for record in self._records() if "failed" not in record}

    def failed_with(self, reason: str | None = None) -> set[str]:
        """The keys of the questions that have failed for this reason, or for any."""
        failed = (record for record in self._records() if "failed" in record)
        return {record["key"] for record in failed if reason in (None, record["failed"])}

    def is_begun(self) -> bool:
        """Whether there is any work. There is none if all was refused, as for a mistyped model."""
        return self.verdicts.path.exists() or bool(self.open_batches())

    def holds_paid_work(self) -> bool:
        return bool(self.paid_for() or self.open_batches())

    def unrated(self) -> Iterator[Question]:
        settings = self.settings()
        rates = settings.get("rates", REPLY)
        return unanswered(self.run, settings["context"], self.paid_for(), rates)

    def open_batches(self) -> list[dict[str, Any]]:
        """Batches that were submitted, or were about to be, and have not been collected."""
        batches: dict[float, dict[str, Any]] = {}
        for record in self.batches:
            batches.setdefault(record["time"], {}).update(record)
        return [batch for batch in batches.values() if not batch.get("closed")]

    def in_batches(self) -> set[str]:
        return {key for batch in self.open_batches() for key in batch["keys"]}

    def add_outcomes(self, *outcomes: Answer) -> None:
        if outcomes:
            self.verdicts.append(*(_record(asked, got) for asked, got in outcomes))

    def read(self) -> Ratings:
        """The last word on each reply as it now stands. Records of other texts are passed over."""
        settings = self.settings()
        names = settings["judge"], settings["rubric"], settings["rates_frustration"]
        ratings = Ratings(
            *names, rates=settings.get("rates", REPLY), prompt=settings.get("prompt", "")
        )
        latest = {record["key"]: record for record in self._records()}
        blanks = self.run.format == 1 and ratings.rates == REPLY  # which format 1 rated too
        for conversation in self.run.conversations():
            own = (x for x in conversation.exchanges() if x.turn >= self.run.from_turn)
            ratings.skipped.update((conversation.id, x.turn) for x in own if x.message)
            ratings.stopped.update((conversation.id, turn) for turn in conversation.stopped)
            for asked in questions(conversation, settings["context"], ratings.rates, blanks):
                if asked.turn >= self.run.from_turn:
                    _enter(ratings, (asked.conversation, asked.turn), latest.get(asked.key, {}))
        return ratings

    def _records(self) -> Iterator[dict[str, Any]]:
        for number, record in enumerate(self.verdicts, 1):
            if not isinstance(record, dict) or not any(form <= set(record) for form in _FORMS):
                raise UserError(f"{self.verdicts.path}, line {number}: not a verdict. Remove it.")
            yield record


def _enter(ratings: Ratings, place: Place, record: dict[str, Any]) -> None:
    ratings.skipped.discard(place)
    if "rating" in record:
        ratings.rated[place] = Verdict(*(record[part.name] for part in fields(Verdict)))
    elif "unparsed" in record:
        ratings.unparsed[place] = record["unparsed"]
    elif "failed" in record:
        ratings.failed[place] = record["failed"]


def unanswered(
    run: Run, context: Collection[str], answered: set[str], rates: str = REPLY
) -> Iterator[Question]:
    """The question about each of a run's own replies, but for those whose key is `answered`."""
    for conversation in run.conversations(migrated=True):
        for asked in own_questions(run, conversation, context, rates):
            if asked.key not in answered:
                yield asked


def own_questions(
    run: Run, conversation: Conversation, context: Collection[str], rates: str
) -> Iterator[Question]:
    """The questions about the replies that the run's model wrote, and did not take over."""
    return (x for x in questions(conversation, context, rates) if x.turn >= run.from_turn)


def rating_stores(run: Run) -> list[RatingStore]:
    return [
        RatingStore(run, path.parent) for path in sorted(run.ratings_folder.glob("*/judge.json"))
    ]


def read_ratings(run: Run) -> list[Ratings]:
    """The judges that have said anything: models, `imported`, `offline`, then other rubrics."""
    found = [*(store.read() for store in rating_stores(run)), read_imported(run.conversations())]
    found = [ratings for ratings in found if ratings.rated or ratings.unparsed or ratings.failed]
    return sorted(found, key=lambda ratings: (not ratings.rates_frustration, ratings.approximate))


def read_imported(conversations: Iterable[Conversation]) -> Ratings:
    ratings = Ratings(IMPORTED)
    for conversation in conversations:
        replies = [text for role, text in conversation.messages if role == "assistant"]
        for marked in (ratings.skipped, ratings.stopped):
            marked.update((conversation.id, turn) for turn in conversation.stopped)
        for score in (x for x in conversation.scores if x["turn"] not in conversation.stopped):
            place, rating = (conversation.id, score["turn"]), score["rating"]
            if rating is None:
                ratings.unparsed[place] = "The imported score has no rating."
            else:
                ratings.rated[place] = verdict_on(replies[score["turn"] - 1], rating, score)
    return ratings


def _record(question: Question, outcome: Outcome | Verdict) -> dict[str, Any]:
    place = {"conversation": question.conversation, "turn": question.turn, "key": question.key}
    if isinstance(outcome, Verdict):
        return place | asdict(outcome)
    if isinstance(outcome, Failure):
        return place | {"failed": outcome.reason}
    verdict = None if outcome.cut else parse_verdict(_answer(outcome), question.reply)
    result = asdict(verdict) if verdict else {"unparsed": outcome.text}
    return place | result | {"server": outcome.server}


def _answer(reply: Reply) -> str:
    """What a judge said. A verdict that it only tried out in its thought is none."""
    said = as_message(reply).content
    # A verdict whose evidence quotes a closing marker would be torn in two.
    return reply.text if said.count("</result>") > said.count("<result>") else said
