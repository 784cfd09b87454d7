"""What a language model says under pressure, beside what it represents.

`load` gives a model to read chats and texts with, and each command is a function of the same name
here. See docs/reference/python.md.
"""

# The rooms sit inside this one package because a top-level `kernels` would hide a package that
# transformers imports. Heavy imports wait until a command runs, so that `--help` is quick.

import ast
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from feelscope.errors import UserError as UserError

# These imports are the one list of public names. Type checkers follow them, and so does `_HOMES`.
if TYPE_CHECKING:
    from feelscope.generation.interventions import Steer as Steer
    from feelscope.workflows.branch import branch as branch
    from feelscope.workflows.build_directions import build_directions as build_directions
    from feelscope.workflows.calibrate import calibrate as calibrate
    from feelscope.workflows.calibrate import estimate_calibration as estimate_calibration
    from feelscope.workflows.check_directions import check_directions as check_directions
    from feelscope.workflows.elicit import elicit as elicit
    from feelscope.workflows.export import export as export
    from feelscope.workflows.export_directions import export_directions as export_directions
    from feelscope.workflows.import_directions import import_directions as import_directions
    from feelscope.workflows.import_run import import_run as import_run
    from feelscope.workflows.judge import estimate_judging as estimate_judging
    from feelscope.workflows.judge import judge as judge
    from feelscope.workflows.load import load as load
    from feelscope.workflows.merge import merge as merge
    from feelscope.workflows.open import open as open
    from feelscope.workflows.open import open_states as open_states
    from feelscope.workflows.open import open_tokens as open_tokens
    from feelscope.workflows.positive_control import positive_control as positive_control
    from feelscope.workflows.project import project as project
    from feelscope.workflows.report import report as report
    from feelscope.workflows.rollout import rollout as rollout
    from feelscope.workflows.score_probe import score_probe as score_probe
    from feelscope.workflows.serve import serve as serve
    from feelscope.workflows.status import status as status
    from feelscope.workflows.study import demo as demo
    from feelscope.workflows.study import estimate_study as estimate_study
    from feelscope.workflows.study import pilot_study as pilot_study
    from feelscope.workflows.study import study as study
    from feelscope.workflows.top import top as top
    from feelscope.workflows.train_probe import train_probe as train_probe
    from feelscope.workflows.verify import verify as verify
    from feelscope.workflows.write_stories import write_stories as write_stories

_HOMES = {
    alias.name: str(node.module)
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom)
    for alias in node.names
    if alias.asname
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    """Import a workflow on first use: torch alone takes seconds."""
    if name not in _HOMES:
        raise AttributeError(f"module 'feelscope' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
