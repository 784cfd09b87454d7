"""Generation: one small interface, and three back ends behind it."""
