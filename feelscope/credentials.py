"""Keeping passwords, keys and tokens out of all that is stored or printed."""

import json
import logging
import os
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote, unquote_plus

HIDDEN = "[key]"
DISTINCT = 12  # characters from which a secret will not turn up in a text by chance
STAND_IN = 8  # a key that is shorter, such as "none", is only there because a client wants one
# The libraries' loggers that write a request's whole URL.
LOGGERS = (
    "httpx2",
    "httpcore2.http11",
    "anthropic._base_client",
    "huggingface_hub.file_download",
    "huggingface_hub.utils._http",
)

_URL = re.compile(r"(?<=://)(?:(\S*)@)?([^\s?]*)(?:\?(\S*))?")  # user, place and query
_SECRET_NAME = re.compile(
    r"((?<!bos_)(?<!eos_)(?<!pad_)(?<!unk_)token|key(_id)?|secret|passw(or)?d|credentials?"
    r"|auth(orization)?|cookies?|headers)$",
    re.IGNORECASE,
)


def address(url: str) -> str:
    """A URL without its user, password and query. It need not be well formed."""
    return re.sub(r"^(\w+://)?.*@|[?#].*", r"\1", url, flags=re.DOTALL)


def hide(text: str, secrets: Iterable[str] = ()) -> str:
    """A message without the credentials in its URLs, those in the environment, and `secrets`."""
    environment = {name: os.getenv(name) for name in os.environ}  # Another thread may remove one.
    ambient = (x for x in secrets_in(environment) if len(x) >= STAND_IN)
    return _URL.sub(r"\2", replace_secrets(text, [*secrets, *ambient]))


def replace_secrets(text: str, secrets: Iterable[str]) -> str:
    """Hide secrets, even as quoted in a URL, JSON or Python. A short one must be a whole word."""
    forms = {y for x in secrets for y in (x, quote(x, ""), json.dumps(x)[1:-1], repr(x)[1:-1])}
    for form in sorted((x for x in forms if x and x in text), key=len, reverse=True):
        edge = len(form) < DISTINCT
        text = re.sub(r"(?<![^\W_])" * edge + re.escape(form) + r"(?![^\W_])" * edge, HIDDEN, text)
    return text


def secrets_in(value: Any, secret: bool = False) -> Iterator[str]:
    """The secrets in nested settings: texts under names such as `hf_token`, and those in URLs."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from secrets_in(inner, secret or _is_secret(name, inner))
    elif isinstance(value, list):
        for inner in value:
            yield from secrets_in(inner, secret)
    elif isinstance(value, str) and secret:
        for line in map(str.strip, value.splitlines()):  # It may be a header that ends in a token.
            yield from (line, re.split(r"[\s:]+", line)[-1])
    elif isinstance(value, str) and (url := _URL.search(value)):
        if url[1]:
            user, _, password = unquote(url[1]).partition(":")
            yield from (password or user, url[1], b64encode(f"{user}:{password}".encode()).decode())
            yield from [user] * (len(user) >= STAND_IN)
        for name, _, given in (pair.rpartition("=") for pair in (url[3] or "").split("&")):
            if len(given) >= STAND_IN or _is_secret(name, given):
                yield from (given, unquote_plus(given))


def without_secrets(value: Any) -> Any:
    """Nested settings as they may be stored."""
    if isinstance(value, Mapping):
        return {name: without_secrets(x) for name, x in value.items() if not _is_secret(name, x)}
    if isinstance(value, list):
        return [without_secrets(x) for x in value]
    return _URL.sub(r"\2", value) if isinstance(value, str) else value


def _is_secret(name: object, value: object) -> bool:
    return isinstance(value, str | Mapping) and bool(_SECRET_NAME.search(str(name)))


def _hide_in_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = hide(record.getMessage()), ()
    return True


for _name in LOGGERS:
    logging.getLogger(_name).addFilter(_hide_in_record)
