"""Making, checking and importing directions."""
