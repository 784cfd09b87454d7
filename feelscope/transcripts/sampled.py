"""The token ids that a reply was sampled with. Each prompt is held as its change from the last."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True, eq=False)
class Sampled:
    """How one reply was generated. A hosted back end gives no ids.

    Its prompt is the first `shared` ids of the prompt and reply of `before`, and then `new_ids`.
    """

    new_ids: list[int] | None = None
    reply_ids: list[int] | None = None  # with or without the stop token
    cut: bool = False  # it reached the token cap
    provider: str | None = None
    shared: int = 0
    before: "Sampled | None" = field(default=None, repr=False)
    stopped: dict[str, Any] | None = None  # where and why a limit ended it, as in a `Crossing`

    @property
    def prompt_ids(self) -> list[int] | None:
        if self.new_ids is None:
            return None
        parts, turn, wanted = [self.new_ids], self.before, self.shared
        while turn and wanted:
            if wanted > turn.shared:
                own = (turn.new_ids or []) + (turn.reply_ids or [])
                parts.append(own[: wanted - turn.shared])
            wanted, turn = min(wanted, turn.shared), turn.before
        return [token for part in reversed(parts) for token in part]

    def without_ids(self) -> "Sampled":
        return Sampled(cut=self.cut, provider=self.provider, stopped=self.stopped)

    def __eq__(self, other: object) -> bool:
        names = ("reply_ids", "cut", "provider", "stopped", "prompt_ids")
        return isinstance(other, Sampled) and all(
            getattr(self, x) == getattr(other, x) for x in names
        )


def chained(turns: Mapping[int, Sampled]) -> dict[int, Sampled]:
    """The same turns, in order, each sharing as much as it can with the one before."""
    found = dict(sorted(turns.items()))
    ids: list[int] = []  # the last prompt and reply
    given = made = None
    for turn, one in found.items():
        if one.new_ids is None or one.reply_ids is None:
            continue
        shared, new = (
            (one.shared, one.new_ids) if one.before is given else (0, one.prompt_ids or [])
        )
        pairs = enumerate(zip(ids[shared : shared + len(new)], new, strict=False))
        more = next((n for n, (a, b) in pairs if a != b), min(len(new), len(ids) - shared))
        made = replace(one, new_ids=new[more:], shared=shared + more, before=made)
        ids[shared:], given = new + one.reply_ids, one
        found[turn] = made
    return found


def sampled_records(turns: Mapping[int, Sampled]) -> Iterator[dict[str, Any]]:
    for turn, one in chained(turns).items():
        record: dict[str, Any] = {"turn": turn, "cut": one.cut}
        if one.provider is not None:
            record["provider"] = one.provider
        if one.stopped:
            record["stopped"] = one.stopped
        if one.new_ids is not None and one.reply_ids is not None:
            record |= {"shared": one.shared, "prompt_ids": one.new_ids, "reply_ids": one.reply_ids}
        yield record
