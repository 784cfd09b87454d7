"""Conversations, protocols, puzzles, rollouts, judges and the run folder."""
