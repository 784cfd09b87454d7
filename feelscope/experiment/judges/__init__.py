"""Judges: what they are asked, how they are reached, and how their verdicts are read."""
