"""Studies: models × protocols, declared in one file."""
