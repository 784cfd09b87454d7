"""Guards on stored work: it resumes only under its own settings, and in a known format."""

from collections.abc import Mapping
from typing import Any

from feelscope.errors import SettingsDiffer, UserError


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """One phrase for each wanted setting that was stored with another value."""
    found: list[str] = []
    for name, new in wanted.items():
        old = stored.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            inner = differences(old, dict.fromkeys(old) | new)
            found += [f"{name} {phrase}" for phrase in inner]
        elif old != new:
            found.append(f"{name} was {_brief(old)}, now {_brief(new)}")
    return found


def require_same(stored: Mapping[str, Any], wanted: Mapping[str, Any], where: object) -> None:
    if found := differences(stored, wanted):
        raise SettingsDiffer(
            f"{where} was made with other settings: {'; '.join(found)}. "
            "Nothing was changed. Repeat the earlier settings, choose another --out, or pass "
            "--overwrite to replace it."
        )


def require_format(found: object, newest: int, where: object) -> None:
    if not str(found).isdecimal():
        raise UserError(f"{where} has no valid format number (found {found!r}).")
    if int(str(found)) > newest:
        raise UserError(
            f"{where} is in format {found}, but this feelscope reads formats up to {newest}. "
            "Upgrade feelscope to open it."
        )


def _brief(value: Any) -> str:
    text = "not set" if value is None else str(value)
    return text if len(text) <= 120 else text[:117] + "..."
