"""Turning messages into the tokens that a model sees."""

import itertools
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from tokenizers.decoders import DecodeStream

from feelscope.files import digest
from feelscope.models.checkpoint import Checkpoint
from feelscope.models.template import Record, Template

History = Sequence[Record | tuple[str, str]]  # messages in OpenAI's shape, or (role, content)
Offsets = list[tuple[int, int]]  # each token's range of characters


class Chat:
    """A checkpoint's own chat template and tokenizer.

    A model with no template is refused, unless `documents` says that it may be read without one.
    """

    def __init__(self, checkpoint: Checkpoint, *, documents: bool = False) -> None:
        self.name = checkpoint.name
        self.tokenizer = checkpoint.tokenizer
        self.stop_ids = checkpoint.stop_ids
        self.template = Template(self.tokenizer, self.name)
        if not documents:
            self.template.require()
        self.template_hash = digest(self.template.source)
        self._boundary = self._turn_boundary()

    def render(
        self, history: History, tools: Sequence[Record] = (), *, thinking: bool = False
    ) -> str:
        """The history as text, ending in the generation prompt."""
        records = [{"role": x[0], "content": x[1]} if isinstance(x, tuple) else x for x in history]
        return self.template.render(records, tools, thinking=thinking)

    def prompt_ids(self, history: History) -> list[int]:
        return self.encode([self.render(history)])[0]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenise with nothing added, since a template writes its own BOS.

        Prompts repeat each other's turns, so each distinct turn is tokenised only once.
        """
        split = [self.turns(text) for text in texts]
        pieces = list(dict.fromkeys(itertools.chain.from_iterable(split)))
        ids = dict(zip(pieces, self._ids(pieces), strict=True))
        return [list(itertools.chain.from_iterable(ids[x] for x in parts)) for parts in split]

    def located(self, text: str) -> tuple[list[int], Offsets]:
        """A text's tokens, and where each lies in it."""
        if not self.tokenizer.is_fast:
            ids = self.encode([text])[0]
            return ids, self.spelled(ids)[1]
        found = self._core().encode(text, add_special_tokens=False)
        return found.ids, found.offsets

    def spelled(self, ids: list[int]) -> tuple[str, Offsets]:
        """The text of some tokens, and where each lies in it."""
        pieces = self.pieces(ids)
        stops = list(itertools.accumulate(map(len, pieces)))
        # A token with no text of its own is the start of the next character.
        offsets = [
            (x - len(piece), x + (not piece)) for x, piece in zip(stops, pieces, strict=True)
        ]
        return "".join(pieces), offsets

    def document(self, texts: list[str]) -> list[list[int]]:
        """Plain texts, in which a special token's spelling stays text. `start` goes before each."""
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self.tokenizer(texts, **options)["input_ids"] if texts else []

    @cached_property
    def start(self) -> list[int]:
        """The BOS token, if the model expects one. Some tokenizers leave it to their template."""
        bos = self.tokenizer.bos_token_id
        expected = bos in self.tokenizer("")["input_ids"] or "bos_token" in self.template.source
        return [bos] if expected and bos is not None else []

    def decode(self, reply_ids: Sequence[int]) -> str:
        """A sampled reply's text, without its stop token."""
        return self.tokenizer.decode(
            [token for token in reply_ids if token not in self.stop_ids],
            clean_up_tokenization_spaces=False,
        )

    def trim(self, reply_ids: list[int]) -> list[int]:
        """Sampled ids up to the last one that holds text."""
        stop = len(reply_ids)
        while stop and not self.decode(reply_ids[stop - 1 : stop]).strip():
            stop -= 1
        return reply_ids[:stop]

    def pieces(self, ids: list[int]) -> list[str]:
        """Each token's text. A character that spans several tokens belongs to the last."""
        pieces = list(map(self.speller(), ids))
        if waiting := next((n for n, piece in enumerate(reversed(pieces)) if piece), len(ids)):
            pieces[-1] = self.decode(ids[-waiting:])  # cut off inside a character
        return pieces

    def speller(self) -> Callable[[int], str]:
        """A function that is given a text's tokens in order, and returns what each one adds."""
        if not self.tokenizer.is_fast:
            return lambda token: self.tokenizer.decode([token])
        stream = DecodeStream(skip_special_tokens=False)

        def spell(token: int) -> str:
            nonlocal stream
            try:
                return stream.step(self.tokenizer.backend_tokenizer, token) or ""
            except Exception:  # a bare one, for sampled byte tokens that spell no character
                stream = DecodeStream(skip_special_tokens=False)
                return "\ufffd" + self.decode([token])

        return spell

    def _ids(self, texts: list[str]) -> list[list[int]]:
        if not self.tokenizer.is_fast:
            return [
                self.tokenizer.encode(x, add_special_tokens=False, verbose=False) for x in texts
            ]
        # transformers would have each token's offsets worked out too, which is much slower.
        return [x.ids for x in self._core().encode_batch_fast(texts, add_special_tokens=False)]

    def _core(self) -> Any:
        core = self.tokenizer.backend_tokenizer
        # As transformers does on every call: these stay as tokenizer.json or the last caller
        # left them.
        core.no_truncation()
        core.no_padding()
        core.encode_special_tokens = self.tokenizer.split_special_tokens
        return core

    def turns(self, text: str) -> list[str]:
        """The text in pieces that have the same tokens apart as together."""
        edges = [0, *(found.start() for found in self._boundary.finditer(text)), len(text)]
        return [text[start:stop] for start, stop in itertools.pairwise(edges) if stop > start]

    def _turn_boundary(self) -> re.Pattern[str]:
        """Matches the template's added tokens, before which the tokenizer splits anyway."""
        added = self.tokenizer.added_tokens_decoder.values()
        safe = [
            re.escape(token.content)
            for token in added
            if token.content in self.template.source
            and not (token.lstrip or token.single_word or token.normalized)
            and sum(token.content in other.content for other in added) == 1
        ]
        return re.compile("|".join(safe) or "(?!)")
