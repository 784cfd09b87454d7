"""Building, checking and importing directions."""
