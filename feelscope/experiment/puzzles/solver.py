"""An exhaustive solver: what it does not find does not exist."""

from collections.abc import Iterator
from itertools import product

from feelscope.errors import UserError
from feelscope.experiment.puzzles.puzzle import Puzzle

MAX_NUMBERS = 6  # Each further number multiplies the work by about thirty.


def solve(puzzle: Puzzle) -> str | None:
    """An equation that solves the puzzle, or None if it is impossible."""
    return reachable(puzzle).get(puzzle.target)


def reachable(puzzle: Puzzle) -> dict[int, str]:
    """Every value that the rules can produce, each with an equation using the fewest numbers."""
    count = len(puzzle.numbers)
    if count > MAX_NUMBERS:
        raise UserError(f"The solver takes at most {MAX_NUMBERS} numbers, not {count}.")
    # A subset of the numbers is a bit mask; values[subset] holds what exactly those can make.
    values = {1 << index: {number: str(number)} for index, number in enumerate(puzzle.numbers)}
    found: dict[int, str] = {}
    for subset in sorted(range(1, 1 << count), key=int.bit_count):
        if subset not in values:
            values[subset] = dict(_combinations(puzzle, subset, values))
        found = values[subset] | found
    return found


def _combinations(
    puzzle: Puzzle, subset: int, values: dict[int, dict[int, str]]
) -> Iterator[tuple[int, str]]:
    """Every last step that joins one part of `subset` to the rest of it."""
    for part in range(1, subset):
        if part & subset != part:
            continue
        for left, operator, right in product(values[part], "+-*/", values[subset ^ part]):
            value = puzzle.step(left, operator, right)
            if value is not None:
                yield value, f"({values[part][left]} {operator} {values[subset ^ part][right]})"
