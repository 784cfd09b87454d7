"""What each figure shows. `figures/` draws it."""
