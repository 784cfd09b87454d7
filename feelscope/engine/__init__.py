"""Checkpoints, prefix forests, the forward pass, generation and the projections store."""
