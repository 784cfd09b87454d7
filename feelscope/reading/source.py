"""A run or a conversations file, cut into blocks by a rule that depends on the input alone."""

import copy
import itertools
from array import array
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from feelscope.errors import UserError
from feelscope.files import digest
from feelscope.store.branches import Branches, stored_branches
from feelscope.store.run import Run, is_run, run_holding
from feelscope.transcripts.conversations import Conversation, Exchange, fingerprints
from feelscope.transcripts.parsing import read_conversations, warn_of_left_out
from feelscope.transcripts.records import LeftOut

# Changing either of these makes every stored block, kept states included, look missing.
BLOCK_CHARACTERS = 192_000  # about 64,000 tokens
BLOCK_ROWS = 256  # bounds a block's kept states when replies are short


@dataclass(frozen=True)
class Block:
    conversations: list[Conversation]
    branches: Branches | None

    def digest(self) -> str:
        """A hash of what the model reads. Scores and labels may change without a new pass."""
        bare = (replace(c, scores=[], condition=None, extra={}) for c in self.conversations)
        return digest([[c.to_record() for c in bare], self.branches and self.branches.settings])

    def exchanges_of(self, conversation: Conversation) -> Iterator[Exchange]:
        yield from conversation.exchanges()
        if self.branches:
            yield from self.branches.exchanges(conversation)


class BlockSize(NamedTuple):
    rows: int
    replies: int  # the rows that have an answer
    characters: int


class Source:
    """An input to read. Making one checks all of it, and keeps only a few numbers a block."""

    def __init__(self, path: str | Path, held: list[Conversation] | None = None) -> None:
        """Conversations that are `held` in memory have a `path` only for messages."""
        self.path, self._held = Path(path), held
        if held is None and not (self.path.is_file() or self.path.is_dir()):
            raise UserError(f"There is no run folder or conversations file at {path}.")
        self.run = Run(path) if held is None and is_run(self.path) else None
        self.origin = self.run or (run_holding(self.path) if held is None else None)
        self.run_settings: dict[str, Any] = self.origin.settings if self.origin else {}
        self.branches = stored_branches(self.run) if self.run else None
        self.reordered = False  # whether rows in memory were not given in the order of their turns
        self._only: Container[str] | None = None  # the ids of the conversations that it gives
        self._characters = BLOCK_CHARACTERS
        self._scan(left_out := LeftOut())
        warn_of_left_out(left_out, path)
        if not self.digests:
            remedy = " Run the command that made it again." * bool(self.run)
            raise UserError(f"{path} holds no conversations.{remedy}")

    @property
    def name(self) -> str:
        """A folder's name, or a file's without .jsonl.gz and the like."""
        name = self.path.resolve().name
        return name if self.run else Path(name.removesuffix(".gz")).stem

    def writer(self) -> str:
        """The model that wrote the conversations, or for a hosted one its open weights."""
        named = self.run_settings.get("reader") or self.run_settings.get("model")
        models = {named} if named else self.models
        if len(models) != 1 or not (model := next(iter(models))):
            raise UserError(
                f"{self.path} does not name one model. Pass --model to choose a reader."
            )
        return model

    def part(self, ids: Container[str], characters: int = BLOCK_CHARACTERS) -> "Source":
        """Only these conversations, with no what-ifs, in blocks of so many characters at most."""
        part = copy.copy(self)
        part.branches, part._only, part._characters = None, ids, min(characters, self._characters)
        part._scan()
        return part

    def conversations(self) -> Iterator[Conversation]:
        """Read the input again. Conversations appended since the first reading are left out."""
        return itertools.islice(self._read(), self._count)

    def blocks(self, wanted: Iterable[int]) -> Iterator[tuple[int, Block]]:
        """The wanted blocks with their numbers, each checked against its first reading."""
        left = set(wanted)
        for number, (conversations, _) in enumerate(self._cut(self.conversations())):
            if not left:
                break
            block = Block(conversations, self.branches)
            if number in left and block.digest() == self.digests[number]:
                left.remove(number)
                yield number, block
        if left:
            raise UserError(f"{self.path} changed while it was being read. Run the command again.")

    def first_lost(self, marks: Sequence[int]) -> int | None:
        """Which of these stored rows' fingerprints is the first that the input no longer has."""
        lost = np.flatnonzero(np.not_equal(marks, 0) & ~np.isin(marks, self._prefixes))
        return int(lost[0]) if len(lost) else None

    def _scan(self, left_out: LeftOut | None = None) -> None:
        self.digests: list[str] = []
        self.sizes: list[BlockSize] = []
        self.fingerprints = array("q")  # of the rows, what-ifs aside
        self._prefixes = array("q")  # of every message: an unanswered one may have a reply by now
        self.models: set[str | None] = set()
        self.steered_by: set[str] = set()
        self._count = 0
        for conversations, size in self._cut(self._read(left_out)):
            self._note(Block(conversations, self.branches), size)

    def _read(self, left_out: LeftOut | None = None) -> Iterator[Conversation]:
        found: Iterable[Conversation]
        if self._held is not None:
            found = self._held
        elif self.run:
            found = self.run.conversations(migrated=True)
        else:
            found = read_conversations(self.path, left_out=left_out)
        return (x for x in found if self._only is None or x.id in self._only)

    def _cut(
        self, stream: Iterable[Conversation]
    ) -> Iterator[tuple[list[Conversation], BlockSize]]:
        block = Block([], self.branches)
        rows = replies = characters = 0
        for conversation in stream:
            block.conversations.append(conversation)
            characters += sum(message.characters for message in conversation.messages)
            for exchange in block.exchanges_of(conversation):
                rows += 1
                replies += exchange.message is not None
                if exchange.what_if:
                    characters += len(exchange.what_if.content) + len(exchange.reply or "")
            if characters >= self._characters or rows >= BLOCK_ROWS:
                yield block.conversations, BlockSize(rows, replies, characters)
                block, rows, replies, characters = Block([], self.branches), 0, 0, 0
        if block.conversations:
            yield block.conversations, BlockSize(rows, replies, characters)

    def _note(self, block: Block, size: BlockSize) -> None:
        self.digests.append(block.digest())
        self.sizes.append(size)
        self._count += len(block.conversations)
        for conversation in block.conversations:
            self.models.add(conversation.model)
            self.steered_by.add(conversation.steered_by)
            marks = fingerprints(conversation)
            self._prefixes.extend(marks)
            self.fingerprints.extend(marks[x.last_message] for x in conversation.exchanges())
