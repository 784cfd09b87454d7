"""From run folders to tables. No other part of the analysis reads a file."""
