"""Where directions are read unless a study says otherwise."""


def two_thirds(depth: int) -> int:
    """The layer two thirds of the way up a model of `depth` layers."""
    return 2 * depth // 3
