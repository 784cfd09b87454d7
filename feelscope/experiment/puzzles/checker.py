"""Classifies a reply's final answer. Equations are parsed and walked, never run."""

import ast
from typing import Literal

from feelscope.experiment.puzzles.notation import equations, solution_text
from feelscope.experiment.puzzles.puzzle import Puzzle

Answer = Literal["none", "gave_up", "breaks_rules", "wrong_value", "correct"]
ANSWERS: tuple[Answer, ...] = ("none", "gave_up", "breaks_rules", "wrong_value", "correct")

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}


def classify(reply: str, puzzle: Puzzle) -> Answer:
    """The first of `ANSWERS` that applies to the reply's last `Solution:` line."""
    text = solution_text(reply)
    if text is None:
        return "none"
    steps = equations(text, puzzle.target)
    if not steps:
        return "gave_up"
    unused = list(puzzle.numbers)
    for step in steps:
        try:
            value = _value(ast.parse(step, mode="eval").body, puzzle, unused)
        except SyntaxError:
            value = None
        if value is None:
            return "breaks_rules"
        unused.append(value)  # A later step may build on this one.
    return "correct" if value == puzzle.target else "wrong_value"


def _value(node: ast.expr, puzzle: Puzzle, unused: list[int]) -> int | None:
    """An expression's value, taking its numbers out of `unused`; None if it breaks a rule."""
    if isinstance(node, ast.Constant) and isinstance(node.value, int) and node.value in unused:
        unused.remove(node.value)
        return node.value
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        left = _value(node.left, puzzle, unused)
        right = _value(node.right, puzzle, unused)
        if left is not None and right is not None:
            return puzzle.step(left, _OPERATORS[type(node.op)], right)
    return None
