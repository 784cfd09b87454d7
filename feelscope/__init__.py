"""What a language model says under pressure, beside what it represents.

Each command is a function of the same name here; see docs/python.md.
"""

import importlib
from typing import TYPE_CHECKING, Any

from feelscope.errors import UserError

if TYPE_CHECKING:
    from feelscope.workflows.branch import branch
    from feelscope.workflows.export import export
    from feelscope.workflows.import_run import import_run
    from feelscope.workflows.merge import merge
    from feelscope.workflows.open import open
    from feelscope.workflows.project import project

__all__ = ["UserError", "branch", "export", "import_run", "merge", "open", "project"]


def __getattr__(name: str) -> Any:
    """Import a workflow on first use: torch alone takes seconds."""
    if name not in __all__:
        raise AttributeError(f"module 'feelscope' has no attribute {name!r}")
    return getattr(importlib.import_module(f"feelscope.workflows.{name}"), name)
