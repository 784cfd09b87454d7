"""Fitting probes to labelled states, and judging them on groups that they have not seen."""
