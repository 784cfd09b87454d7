"""The words of a report's page."""

import html
import re

from feelscope.reporting.page import write_report


def visible_words(path):
    page = re.sub(r"<(script|style).*?</\1>", "", path.read_text(), flags=re.S)
    words = " ".join(html.unescape(re.sub(r"<[^>]*>", "", page)).split())
    assert not re.search(r"\b(nan|None|inf)\b", words)
    return words


def page_words(analysis, out):
    return visible_words(write_report(analysis, out))
