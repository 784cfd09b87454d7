"""Finding the commands of a package."""

import importlib
import pkgutil

import click


def commands_in(package: str) -> list[click.Command]:
    """The `command` of each module. They import their workflows late, so this is quick."""
    modules = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return [importlib.import_module(f"{package}.{module.name}").command for module in modules]
