"""Message Batches, kept in a log so that no restart pays for one twice.

The API has no idempotency key. So the intent to submit is logged first, and if no id follows it,
the batch is looked for among the account's recent ones.
"""

import json
import logging
import time
from collections.abc import Iterable, Iterator
from typing import Any

import anthropic

from feelscope.engine.generation.base import Failure, Outcome
from feelscope.errors import UserError
from feelscope.experiment.judges.claude import JUNK, RETRIES, Claude, read_message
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
    def __init__(self, claude: Claude, store: RatingStore) -> None:
        self._claude, self._store = claude, store
        self._api = claude.client.messages.batches
        self._judge = digest(claude.judge.settings())

    def submit(self, questions: Iterable[Question]) -> None:
        requests: list[dict[str, Any]] = []
        size = 0
        for question in questions:
            request = {
                "custom_id": self._custom_id(question),
                "params": self._claude.body(question),
            }
            length = len(json.dumps(request))
            if requests and (len(requests) == MAX_REQUESTS or size + length > MAX_BYTES):
                self._submit(requests)
                requests, size = [], 0
            requests.append(request)
            size += length
        if requests:
            self._submit(requests)

    def collect(self) -> None:
        """Wait for each submitted batch, and store its verdicts."""
        for batch in self._store.open_batches():
            try:
                outcomes = self._outcomes(batch)
            except (anthropic.AnthropicError, *JUNK) as error:
                reason = self._claude.failure(error).reason
                raise UserError(f"{reason} The batch is kept: run this again.") from error
            for question in self._store.unrated():
                if outcome := outcomes.get(self._custom_id(question)):
                    self._store.add_outcome(question, outcome)
            self._store.batches.append(batch | {"closed": True})

    def _custom_id(self, question: Question) -> str:
        """Another batch's result can match only if it answers this question under this rubric."""
        return digest([self._judge, question.key])

    def _submit(self, requests: list[Any]) -> None:
        batch: dict[str, Any] = {"time": time.time(), "requests": len(requests)}
        self._store.batches.append(batch)
        # The SDK would send it again even after an error that leaves the first one's fate unknown.
        once = self._claude.client.with_options(max_retries=0).messages.batches
        for attempt in range(RETRIES + 1):
            try:
                batch["id"] = once.create(requests=requests).id
            except (anthropic.APIError, *JUNK) as error:
                status = getattr(error, "status_code", 0)
                turned_away = 400 <= status < 500 or status == 529
                if status in (429, 529) and attempt < RETRIES:
                    time.sleep(FIRST_PAUSE * 2**attempt)
                    continue
                if turned_away:
                    self._store.batches.append(batch | {"closed": True})
                reason = self._claude.failure(error).reason
                raise UserError(f"{reason} Run this again: nothing is sent twice.") from error
            self._store.batches.append(batch)
            log.info("Submitted %s, with %d requests.", batch["id"], len(requests))
            return

    def _outcomes(self, batch: dict[str, Any]) -> dict[str, Outcome]:
        if time.time() - batch["time"] > KEPT_FOR:
            log.warning("A batch's results have expired. Its replies will be sent again.")
            return {}
        try:
            ids = [batch["id"]] if batch.get("id") else list(self._candidates(batch))
            return {key: outcome for id in ids for key, outcome in self._results(id)}
        except anthropic.NotFoundError as error:
            raise UserError(
                "The API cannot find a batch that was submitted for this run. Use the key that "
                f"submitted it, or delete {self._store.batches.path} to pay for it again."
            ) from error

    def _candidates(self, batch: dict[str, Any]) -> Iterator[str]:
        """The batches that could be one whose id was never logged. The newest are listed first."""
        known = {record.get("id") for record in self._store.batches}
        for found in self._api.list(limit=100):
            if found.created_at.timestamp() < batch["time"] - CLOCK_SLACK:
                return
            size = sum(found.request_counts.model_dump().values())
            if size == batch["requests"] and found.id not in known:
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
