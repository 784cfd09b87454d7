"""Turning messages into the tokens that a model sees."""

import itertools
import re
from collections.abc import Sequence

from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream

from feelscope.engine.checkpoint import Checkpoint
from feelscope.errors import UserError, first_line
from feelscope.files import digest

History = Sequence[tuple[str, str]]  # (role, content)


class Chat:
    """A checkpoint's own chat template and tokenizer, with thinking off."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = checkpoint.name
        self.tokenizer = checkpoint.tokenizer
        self.stop_ids = checkpoint.stop_ids
        if not self.tokenizer.chat_template:
            raise UserError(f"{self.name} has no chat template. Use an instruction-tuned model.")
        self.template: str = self.tokenizer.get_chat_template()
        self.template_hash = digest(self.template)
        self._boundary = self._turn_boundary()

    def render(self, history: History) -> str:
        """The history as text, ending in the generation prompt."""
        messages = [{"role": role, "content": content} for role, content in history]
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=False,
                # Llama 3.2 would write today's date, and so read differently every day.
                date_string="26 Jul 2024",
            )
        except TemplateError as error:
            message = f"the chat template of {self.name} refuses it: {first_line(error)}"
            raise UserError(message) from error
        if any(role == "system" and content.strip() not in text for role, content in history):
            raise UserError(f"the chat template of {self.name} drops its system message.")
        return text

    def prompt_ids(self, history: History) -> list[int]:
        return self.encode([self.render(history)])[0]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenise with nothing added, since a template writes its own BOS.

        Prompts repeat each other's turns, so each distinct turn is tokenised only once.
        """
        split = [self._turns(text) for text in texts]
        pieces = list(dict.fromkeys(itertools.chain.from_iterable(split)))
        if not pieces:
            return [[] for _ in texts]
        ids = dict(zip(pieces, self._ids(pieces), strict=True))
        return [list(itertools.chain.from_iterable(map(ids.get, parts))) for parts in split]  # type: ignore[arg-type]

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
        stream, pieces = DecodeStream(skip_special_tokens=False), []
        for token in ids:
            try:
                pieces.append(stream.step(self.tokenizer.backend_tokenizer, token) or "")
            except Exception:  # a bare one, for sampled byte tokens that spell no character
                pieces.append("\ufffd" + self.decode([token]))
                stream = DecodeStream(skip_special_tokens=False)
        return pieces

    def _ids(self, texts: list[str]) -> list[list[int]]:
        if not self.tokenizer.is_fast:
            return [
                self.tokenizer.encode(x, add_special_tokens=False, verbose=False) for x in texts
            ]
        # transformers would have each token's offsets worked out too, which is much slower.
        core = self.tokenizer.backend_tokenizer
        # As it does on every call: these three stay as tokenizer.json or the last caller left them.
        core.no_truncation()
        core.no_padding()
        core.encode_special_tokens = self.tokenizer.split_special_tokens
        return [found.ids for found in core.encode_batch_fast(texts, add_special_tokens=False)]

    def _turns(self, text: str) -> list[str]:
        edges = [0, *(found.start() for found in self._boundary.finditer(text)), len(text)]
        return [text[start:stop] for start, stop in itertools.pairwise(edges) if stop > start]

    def _turn_boundary(self) -> re.Pattern[str]:
        """Matches the template's special tokens, before which the tokenizer splits anyway."""
        added = self.tokenizer.added_tokens_decoder.values()
        safe = [
            re.escape(token.content)
            for token in added
            if token.special
            and token.content in self.template
            and not (token.lstrip or token.single_word or token.normalized)
            and sum(token.content in other.content for other in added) == 1
        ]
        return re.compile("|".join(safe) or "(?!)")
