"""Estimates, intervals and tests. Everything here takes arrays and knows nothing of files."""
