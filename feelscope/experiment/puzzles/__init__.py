"""Numeric puzzles: their wording and rules, a solver, a generator and an answer checker."""
