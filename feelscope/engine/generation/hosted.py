"""What the clients of hosted models share: when to give up, base URLs, and servers' messages."""

import re
from typing import Any

from feelscope.errors import UserError

RETRIES = 4
GIVE_UP_AFTER = 32  # failures in a row that are the service's, not one reply's

_URL = r"https?://([^/\s]+@)?([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/\S*)?"


def check_url(url: str, example: str) -> None:
    if not re.fullmatch(_URL, url):
        raise UserError(f"The base URL must look like {example}, but is {url!r}.")


def error_message(body: Any, key: str) -> str:
    """The message in an error's body, fit to be shown and stored: a proxy may echo the key."""
    detail = body.get("error", body) if isinstance(body, dict) else body
    message = str(detail.get("message", detail) if isinstance(detail, dict) else detail)
    if key:
        message = message.replace(key, "[key]")
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", message).strip()[:300]
