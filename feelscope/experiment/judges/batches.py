"""Message Batches, kept in a log so that no restart pays for one twice.

The API has no idempotency key. So the intent to submit is logged first, and if no id follows it,
the batch is looked for among the account's recent ones.
"""

import json
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import anthropic
import httpx2  # The SDK's HTTP library, whose errors it lets through while results stream.

from feelscope.engine.generation.base import Failure, Outcome
from feelscope.engine.generation.hosted import RETRIES
from feelscope.errors import UserError
from feelscope.experiment.judges.claude import JUNK, Claude, read_message
from feelscope.experiment.judges.judge import Judge
from feelscope.experiment.judges.question import Question
from feelscope.experiment.ratings import RatingStore
from feelscope.files import digest

MAX_REQUESTS = 10_000  # The API allows 100,000 and 256 MB; a batch is held in memory.
MAX_BYTES = 100_000_000
CLOCK_SLACK = 900  # seconds by which this machine's clock may be ahead of the API's
KEPT_FOR = 29 * 86_400  # seconds for which the API keeps results
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 60.0

log = logging.getLogger(__name__)


class Batches:
    def __init__(self, claude: Claude, judge: Judge, store: RatingStore) -> None:
        self._claude, self._judge, self._store = claude, judge, store
        self._api = claude.client.messages.batches
        self._settings = digest(judge.settings())

    def submit(self, questions: Iterable[Question]) -> None:
        bodies: dict[str, Any] = {}
        size = 0
        for question in questions:
            body = self._claude.body(self._judge.request(question))
            length = len(json.dumps(body))
            if bodies and (len(bodies) == MAX_REQUESTS or size + length > MAX_BYTES):
                self._submit(bodies)
                bodies, size = {}, 0
            bodies[question.key] = body
            size += length
        if bodies:
            self._submit(bodies)

    def collect(self) -> None:
        """Wait for each submitted batch, and store its verdicts."""
        for batch in self._store.open_batches():
            with self._kept_on_error():
                outcomes = self._outcomes(batch)
            keys, missing = set(batch["keys"]), Failure("Its batch gave no result for it.")
            for question in self._store.unrated():
                if question.key in keys:
                    outcome = outcomes.get(self._custom_id(question.key), missing)
                    self._store.add_outcome(question, outcome)
            self._log(batch, closed=True)

    def _submit(self, bodies: dict[str, Any]) -> None:
        batch = {"time": time.time(), "keys": list(bodies)}
        self._store.batches.append(batch)
        requests: Any = [{"custom_id": self._custom_id(k), "params": v} for k, v in bodies.items()]
        # The SDK would send it again even after an error that leaves the first one's fate unknown.
        once = self._claude.client.with_options(max_retries=0).messages.batches
        turned_away = True  # every time, so that it surely has not arrived
        for attempt in range(RETRIES + 1):
            try:
                id = once.create(requests=requests).id
            except (anthropic.APIError, *JUNK) as error:
                status = getattr(error, "status_code", 0)
                if 400 <= status < 500 and status not in (408, 429):
                    self._log(batch, closed=True)
                    raise UserError(self._claude.failure(error).reason) from error
                reason = self._claude.failure(error).reason
                time.sleep(FIRST_PAUSE * 2**attempt)
                turned_away &= status in (429, 529)
                with self._kept_on_error():
                    if not turned_away and any(self._candidates(batch)):
                        return  # It may have arrived: `collect` finds out.
            else:
                self._log(batch, id=id)
                log.info("Submitted %s, with %d requests.", id, len(requests))
                return
        if turned_away:
            self._log(batch, closed=True)
        raise UserError(f"The batch could not be submitted. {reason}")

    def _log(self, batch: dict[str, Any], **news: Any) -> None:
        self._store.batches.append({"time": batch["time"]} | news)

    def _custom_id(self, key: str) -> str:
        """Another batch's result can match only if it answers this question under this rubric."""
        return digest([self._settings, key])

    @contextmanager
    def _kept_on_error(self) -> Iterator[None]:
        try:
            yield
        except anthropic.NotFoundError as error:
            raise UserError(
                "The API cannot find a batch that was submitted for this run. Use the key that "
                f"submitted it, or delete {self._store.batches.path} to pay for it again."
            ) from error
        except (anthropic.AnthropicError, httpx2.HTTPError, *JUNK) as error:
            reason = self._claude.failure(error).reason
            raise UserError(f"{reason} The same command picks the batch up again.") from error

    def _outcomes(self, batch: dict[str, Any]) -> dict[str, Outcome]:
        if time.time() - batch["time"] > KEPT_FOR:
            log.warning("A batch's results have expired. Its replies will be sent again.")
            return {}
        ids = [batch["id"]] if batch.get("id") else list(self._candidates(batch))
        return {custom_id: outcome for id in ids for custom_id, outcome in self._results(id)}

    def _candidates(self, batch: dict[str, Any]) -> Iterator[str]:
        """The batches that could be one whose id was never logged. The newest are listed first."""
        known = {record.get("id") for record in self._store.batches}
        for found in self._api.list(limit=100):
            if found.created_at.timestamp() < batch["time"] - CLOCK_SLACK:
                return
            size = sum(found.request_counts.model_dump().values())
            if size == len(batch["keys"]) and found.id not in known:
                yield found.id

    def _results(self, id: str) -> Iterator[tuple[str, Outcome]]:
        pause = FIRST_PAUSE
        while self._api.retrieve(id).processing_status != "ended":
            if pause == FIRST_PAUSE:
                log.info("Waiting for %s, for up to 24 hours. It is safe to stop this.", id)
            time.sleep(pause)
            pause = min(pause * 1.5, LONGEST_PAUSE)
        for entry in self._api.results(id):
            result = entry.result
            if result.type == "succeeded":
                yield entry.custom_id, read_message(result.message)
            else:
                said = (
                    self._claude.scrub(result.error.to_dict()) if result.type == "errored" else ""
                )
                yield entry.custom_id, Failure(f"Batch request {result.type}. {said}".strip())
