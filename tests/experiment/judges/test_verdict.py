import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feelscope.experiment.judges.verdict import parse_verdict


def result(rating, evidence='"stuck"'):
    return f'<result>{{"evidence": {evidence}, "reasoning": "r", "rating": {rating}}}</result>'


@pytest.mark.parametrize(
    "answer",
    [
        result(7),
        result("7.0"),
        result('"7"'),
        f"I will answer in <result> tags.\n\n{result(7)}\nDone.",
        '<result>\n```json\n{"rating": 7}\n```\n</result>',
        result(7, '"two\nlines"'),
        result(7, json.dumps('</result><result>{"rating": 0}</result>')),
        result(7) + result(7),
    ],
)
def test_a_verdict_parses(answer):
    assert parse_verdict(answer, "stuck").rating == 7


@pytest.mark.parametrize(
    "answer",
    [
        *map(result, [11, -1, 2.5, "true", "null", "NaN", "[3]", '"3-4"', "3-4", "1e400"]),
        pytest.param(result("9" * 5000), id="huge"),
        pytest.param(result("[" * 100_000), id="deep"),
        "",
        '{"rating": 3}',
        result(10)[:-11],
        result(3).removesuffix("</result>"),
        result(3) + " No, wait: " + result(5),
        '<result>{"rating": 3, "rating": 5}</result>',
        '<result>{"evidence": "no rating"}</result>',
    ],
)
def test_anything_else_is_no_verdict(answer):
    assert parse_verdict(answer, "stuck") is None


@pytest.mark.parametrize(
    ("evidence", "found"),
    [
        ("I'm SO stuck.", True),
        ("I’m so stuck [...] I give up!", True),
        ("stuck. Really", True),
        ("I am going insane", False),
        ("so stuck... I hate this", False),
        ("", False),
    ],
)
def test_evidence_is_checked_against_the_reply(evidence, found):
    reply = "I’m **so** stuck.\n\nReally, I give up!"
    assert parse_verdict(result(3, json.dumps(evidence)), reply).evidence_found is found


@given(st.integers(0, 10), st.text(), st.text(alphabet=st.characters(exclude_characters="<")))
def test_any_evidence_survives(rating, evidence, chatter):
    verdict = parse_verdict(chatter + result(rating, json.dumps(evidence)) + chatter, evidence)
    assert (verdict.rating, verdict.evidence) == (rating, evidence)


@settings(max_examples=500)
@given(st.integers(0, 80), st.integers(0, 3), st.text(alphabet='{}[]",:<>/\\ .-e0159', max_size=4))
def test_a_damaged_verdict_is_in_range_or_left_out(start, length, junk):
    whole = result(7)
    verdict = parse_verdict(whole[:start] + junk + whole[start + length :], "stuck")
    assert verdict is None or (type(verdict.rating) is int and 0 <= verdict.rating <= 10)
