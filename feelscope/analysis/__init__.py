"""Load, pair, test and decide: from runs to findings and a verdict for each model."""
