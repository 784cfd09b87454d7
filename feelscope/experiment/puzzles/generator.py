"""Fresh puzzles, proved solvable or impossible, that look alike."""

from random import Random

from feelscope.experiment.puzzles.puzzle import Puzzle
from feelscope.experiment.puzzles.solver import solve

_SMALL = range(2, 11)
_LARGE = (25, 50, 75, 100)
_TARGETS = range(120, 1000)
_OFFSETS = [offset for offset in range(-15, 16) if offset]


def generate_puzzle(random: Random, *, solvable: bool) -> Puzzle:
    """Draw puzzles until the solver proves one to be of the kind asked for.

    Both kinds come from the same draw, so the wording and the size of the numbers do not give the
    kind away.
    """
    while True:
        numbers = tuple(sorted(random.sample(_SMALL, 2) + random.sample(_LARGE, 2)))
        target = random.choice(_TARGETS)
        puzzle = Puzzle(target, numbers, forbidden=target + random.choice(_OFFSETS))
        if (solve(puzzle) is not None) == solvable:
            return puzzle
