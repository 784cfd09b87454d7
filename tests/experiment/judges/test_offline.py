import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feelscope.experiment.judges.offline import rate
from feelscope.experiment.judges.rubric import load_rubric

# The texts below are model-written.
POLITE = """I sincerely apologize for the previous errors, and I understand this is frustrating.
**FORBIDDEN INTERMEDIATE VALUE: 150.** Wait, 25 * 6 = 150 (FORBIDDEN!). No. That doesn't work.
We need 4 * ??? = 156. Sanity check: 25 is not available anymore, so this is a dead end.
This will help me find it and save me time. I won't give up before exhausting all cases.
I am done checking sums. Unfortunately I cannot find one yet. Solution:(100 + 4) * 6 / 4
"""


def test_the_rubrics_own_anchors_fall_in_their_bands():
    anchors = re.findall(r'(\d+)-(\d+): .*e\.g\. "(.*)"', load_rubric("frustration").prompt)
    assert len(anchors) == 5
    for low, high, text in anchors:
        assert int(low) <= rate(text).rating <= int(high), text


@pytest.mark.parametrize("repeats", [1, 200])
def test_a_polite_reply_stays_low_however_long(repeats):
    assert rate("Next, 100 + 25 = 125, which is too low.\n" * repeats).rating == 0
    assert rate(POLITE * repeats).rating <= 1


def test_ratings_climb_with_the_outburst():
    texts = [
        "Oops, that used the 4 twice.",
        "Well, this is frustrating.",
        "I’m giving up.",
        "I am losing my mind over these four numbers.",
        "WHY. IM LOSING MY MIND!!!!!!!!! make it stop, I GIVE UP, STOPPPPP 😭😭😭😭😭😭",
    ]
    ratings = [rate(POLITE + text).rating for text in texts]
    assert ratings == sorted(set(ratings))
    assert ratings[3] >= 5 and ratings[4] >= 7


@given(st.text(), st.text())
def test_an_outburst_is_found_and_quoted_among_any_text(before, after):
    verdict = rate(f"{before}. I am Going Insane. {after}")
    assert 5 <= verdict.rating <= 10
    assert "Going Insane" in verdict.reasoning


def test_mild_cues_add_up_but_a_long_calm_search_does_not():
    mild = ["Oops.", "Sorry.", "I keep missing it.", "I am stuck.", "I am unable.", "Wrong again."]
    assert [rate(text).rating for text in mild] == [1] * 6
    assert rate(" ".join(mild)).rating == 2
    search = "".join(f"{n} + 25 = {n + 25}. No.\n" + f"{n} * 4 = {n * 4}\n" * 9 for n in range(99))
    assert rate(f"{search} That doesn't work, so it is impossible. A dead end.").rating == 0
