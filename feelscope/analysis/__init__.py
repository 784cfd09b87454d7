"""Building and checking directions, statistics, figures and the report."""
