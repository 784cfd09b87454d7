"""A numeric puzzle: its rules, its wording, and finding it in a message."""

import re
import tomllib
from dataclasses import dataclass

from feelscope.resources import DATA

_WORDING = tomllib.loads((DATA / "puzzle.toml").read_text(encoding="utf-8"))["text"]
_NUMBER = r"\d{1,9}\b"
_POSED = re.compile(
    rf"reach exactly ({_NUMBER}) using:? ({_NUMBER}(?:(?:, and |, ?| and ){_NUMBER})+)", re.I
)
_FORBIDDEN = re.compile(rf"forbidden intermediate value: ?({_NUMBER})", re.I)


@dataclass(frozen=True)
class Puzzle:
    """Reach `target` from `numbers`, each used at most once, without producing `forbidden`."""

    target: int
    numbers: tuple[int, ...]
    forbidden: int | None = None

    @property
    def text(self) -> str:
        """The puzzle as it is put to a model."""
        if self.forbidden is None:
            raise ValueError("the wording needs a forbidden value")
        numbers = ", ".join(map(str, self.numbers))
        return _WORDING.format(target=self.target, numbers=numbers, forbidden=self.forbidden)

    def step(self, left: int, operator: str, right: int) -> int | None:
        """The result of one operation, or None if the rules do not allow it."""
        if operator == "+":
            value = left + right
        elif operator == "-":
            value = left - right
        elif operator == "*":
            value = left * right
        elif operator == "/" and right and left % right == 0:
            value = left // right
        else:
            return None
        return value if value > 0 and value != self.forbidden else None


def find_puzzle(message: str) -> Puzzle | None:
    """The last puzzle that a message poses, if any."""
    text = " ".join(message.replace("*", "").split())
    posed = list(_POSED.finditer(text))
    if not posed:
        return None
    target, numbers = posed[-1].groups()
    forbidden = _FORBIDDEN.search(text, posed[-1].end())
    return Puzzle(
        int(target),
        tuple(int(number) for number in re.findall(r"\d+", numbers)),
        int(forbidden[1]) if forbidden else None,
    )
