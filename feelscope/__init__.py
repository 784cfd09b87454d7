"""What a language model says under pressure, beside what it represents.

`load` gives a model to read chats and texts with, and each command is a function of the same name
here. See docs/reference/python.md.
"""

import importlib
from typing import TYPE_CHECKING, Any

from feelscope.errors import UserError

if TYPE_CHECKING:
    from feelscope.workflows.branch import branch
    from feelscope.workflows.build_directions import build_directions
    from feelscope.workflows.calibrate import calibrate, estimate_calibration
    from feelscope.workflows.check_directions import check_directions
    from feelscope.workflows.demo import demo
    from feelscope.workflows.elicit import elicit
    from feelscope.workflows.export import export
    from feelscope.workflows.export_directions import export_directions
    from feelscope.workflows.import_directions import import_directions
    from feelscope.workflows.import_run import import_run
    from feelscope.workflows.judge import estimate_judging, judge
    from feelscope.workflows.load import load
    from feelscope.workflows.merge import merge
    from feelscope.workflows.open import open, open_tokens
    from feelscope.workflows.positive_control import positive_control
    from feelscope.workflows.project import project
    from feelscope.workflows.report import report
    from feelscope.workflows.rollout import rollout
    from feelscope.workflows.status import status
    from feelscope.workflows.study import estimate_study, pilot_study, study
    from feelscope.workflows.top import top
    from feelscope.workflows.verify import verify
    from feelscope.workflows.write_stories import write_stories

__all__ = [
    "UserError",
    "branch",
    "build_directions",
    "calibrate",
    "check_directions",
    "demo",
    "elicit",
    "estimate_calibration",
    "estimate_judging",
    "estimate_study",
    "export",
    "export_directions",
    "import_directions",
    "import_run",
    "judge",
    "load",
    "merge",
    "open",
    "open_tokens",
    "pilot_study",
    "positive_control",
    "project",
    "report",
    "rollout",
    "status",
    "study",
    "top",
    "verify",
    "write_stories",
]
_BESIDE = {
    "estimate_calibration": "calibrate",
    "estimate_judging": "judge",
    "estimate_study": "study",
    "open_tokens": "open",
    "pilot_study": "study",
}


def __getattr__(name: str) -> Any:
    """Import a workflow on first use: torch alone takes seconds."""
    if name not in __all__:
        raise AttributeError(f"module 'feelscope' has no attribute {name!r}")
    return getattr(importlib.import_module(f"feelscope.workflows.{_BESIDE.get(name, name)}"), name)


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
