"""Long grids of parameters, of which `make test` takes a part and `make test-all` the whole."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def thinned(cases, every):
    """Of these tuples, all but the first of each `every` are slow."""
    return [slow(*case) if n % every else case for n, case in enumerate(cases)]
