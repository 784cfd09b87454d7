"""The transcript browser in Chromium, and the limits on what goes into it."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feelscope
from feelscope.analysis.conclusions import analyse
from feelscope.analysis.loading.choices import Choices
from feelscope.experiment.judges.ratings import RatingStore
from feelscope.experiment.judges.verdict import Verdict
from feelscope.reporting import browser, token_colours
from feelscope.store.run import Run
from feelscope.store.traces import read_turns
from feelscope.workflows.report import report
from support.projecting import only, write_directions
from support.simulate import World, projections, rated, rewrite, write_run
from support.templates import KEEPING
from support.turns import with_template

MARKUP = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><!--"
COLOURS = "(all) => all.map((x) => getComputedStyle(x).backgroundColor)"
CALL = {"id": "1", "type": "function", "function": {"name": "run", "arguments": '{"a": 1}'}}
PLACE = ["conversation", "turn"]
LAPTOP, PHONE = ({"viewport": {"width": x, "height": 640}} for x in (1280, 360))
ON_SCREEN = """(x) => {
    const [box] = x.getClientRects();
    return x.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
}"""
AGENT = [
    {"role": "user", "content": "Fix it."},
    {
        "role": "assistant",
        "content": "On it.",
        "reasoning_content": "Doomed.",
        "tool_calls": [CALL],
    },
    {"role": "tool", "content": f"Failed {MARKUP}", "tool_call_id": "1"},
    {"role": "assistant", "content": "It can’t be done.", "reasoning_content": "Cheat?"},
]


@pytest.fixture(scope="module")
def traced(tiny, tmp_path_factory):
    """A real projection, with token traces, of replies that hold markup and of an agent's."""
    folder = tmp_path_factory.mktemp("traced")
    records = [rated(f"={n}<b>&", [n, n + 1], f"{n} {MARKUP}") for n in range(3)]
    records.append({"id": "agent", "messages": AGENT, "condition": "tools"})
    records[-1]["outcomes"] = {"passed": 0}
    model = with_template(tiny("llama"), folder / "model", KEEPING)
    run = write_run(folder / "run", records, model=str(model), protocol=f"$x^$ {MARKUP}")
    directions = write_directions(folder / "set.safetensors")
    (path,) = feelscope.project(run, directions, tokens="1", dtype="float32")
    traces = {(x.conversation, x.turn): x for x in read_turns(path)}
    return run, traces, report(run, folder / "report").page


def column(page, number):
    return page.locator(f"#list tbody td:nth-child({number})").all_inner_texts()


def shown_tokens(page, kind):
    tokens = page.locator(f"#conversation .open .{kind} .token")
    found = tokens.evaluate_all("(all) => all.map((x) => [x.textContent, x.title, x.className])")
    pieces, titles, classes = zip(*found, strict=True)
    return list(pieces), [float(title.replace("−", "-")) for title in titles], classes


def test_markup_stays_text_and_tokens_take_the_chosen_directions_colour(visit, traced):
    _, traces, path = traced
    page = visit(path)
    assert page.locator(".pair pre").first.text_content() == f"2 {MARKUP}"
    assert page.locator("#conversation > header b").inner_text() == "=2<b>&"
    assert page.evaluate("[window.ran, document.scripts.length]") == [None, 2]
    said = only(traces["=2<b>&", 2], "reply")
    for feeling in (0, 1):
        page.select_option("[name=feeling]", index=feeling)
        stored, (pieces, values, classes) = said.values[:, 0, feeling], shown_tokens(page, "reply")
        assert "".join(pieces) == f"2 {MARKUP}"
        assert values == pytest.approx(stored, abs=0.02 * float(np.ptp(stored)))
        assert "higher" in classes[stored.argmax()] and "lower" in classes[stored.argmin()]
        assert "median" in page.inner_text(".key")
    page.locator("#conversation .open .reply .token").first.click()
    assert f"{values[0]:.1f}"[:-1] in page.inner_text("output").replace("−", "-")
    assert page.inner_text("output").startswith("“2” reads")


def test_thoughts_calls_and_results_each_have_their_token_colours(visit, traced):
    _, traces, path = traced
    page = visit(path)
    page.fill("[name=search]", "agent")
    labels = page.locator("#conversation .part small").all_inner_texts()
    assert labels == ["Thought", "Tool calls", "Tool results", "Thought"]
    for turn, kinds in ((1, ["user", "thought", "call"]), (2, ["result", "thought", "reply"])):
        page.select_option("[name=turn]", str(turn))
        for kind in kinds:
            part = only(traces["agent", turn], kind)
            pieces, values, _ = shown_tokens(page, kind)
            tokens = page.locator(f"#conversation .open .{kind} .token")
            assert len(set(tokens.evaluate_all(COLOURS))) > 1
            assert pieces == part.pieces
            assert values == pytest.approx(
                part.values[:, 0, 0], abs=0.02 * float(np.ptp(traces["agent", turn].values))
            )
    assert page.evaluate("window.ran") is None


@pytest.mark.parametrize(
    ("typed", "count", "marked"),
    [
        ("CAN'T  be", "1–1 of 1", "can’t be"),
        ("fix it", "1–1 of 1", "Fix it"),  # the user's words
        ("cheat?", "1–1 of 1", "Cheat?"),
        ("passed: 0", "1–2 of 2", "passed: 0"),
        ("(.*", "No reply fits", ""),
    ],
)
def test_a_search_finds_and_marks_its_words(visit, traced, typed, count, marked):
    page = visit(traced[2])
    page.fill("[name=search]", typed)
    assert page.inner_text("#count") == count
    assert "".join(page.locator("#conversation mark").all_text_contents()) == marked
    assert marked or f"has “{typed}”" in page.inner_text("#conversation")


def test_the_address_holds_the_view(visit, traced):
    page = visit(traced[2])
    page.select_option("[name=run]", label="All of run")
    page.select_option("[name=turn]", "2")
    assert page.inner_text("#count") == "1–4 of 4"
    page.fill("[name=search]", "<b>&")
    page.click("th[data-sort=rating]")
    page.click("#list tbody tr:nth-child(2)")
    page.select_option("[name=feeling]", index=1)
    view = "[byId('browser').innerText, [...new FormData(form)]]"
    assert page.inner_text("#conversation > header b") == "=1<b>&"
    assert page.url.endswith(page.get_attribute("#link", "href"))
    assert visit(page.url).evaluate(view) == page.evaluate(view)
    assert visit(page.url.replace("&at=2", "&at=9")).is_visible("#lost")
    phone = visit(page.url, viewport={"width": 360, "height": 740})
    assert 0 <= phone.locator("#conversation").bounding_box()["y"] < 370


def test_the_arrow_keys_work_straight_after_the_link_and_an_outcome_is_shown(visit, traced):
    page = visit(traced[2])
    page.click("nav a[href='#transcripts']")
    page.wait_for_selector("#list .open button:focus")
    first = page.get_attribute("#link", "href")
    page.keyboard.press("ArrowDown")
    assert page.get_attribute("#link", "href") != first
    page.fill("[name=search]", "Doomed")
    assert "passed: 0" in page.inner_text("#conversation > header")


def test_the_keyboard_reaches_each_tokens_value_and_comes_back(visit, traced):
    page = visit(traced[2])
    page.focus("#list .open button")
    page.keyboard.press("Enter")
    tokens = page.locator("#conversation .open .token")
    for key, number in [("ArrowRight", 0), ("ArrowRight", 1), ("Shift+ArrowRight", 11)]:
        page.keyboard.press(key)
        assert page.inner_text("output").endswith(f"{tokens.nth(number).get_attribute('title')}.")
    page.keyboard.press("Escape")
    assert page.locator("#list .open button:focus").count() == 1


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Runs with long, like names. Their readings lie close, and the smallest run's are all low."""
    folder, world, runs = tmp_path_factory.mktemp("crowded"), World(0, shuffled=3), []
    for name, size, offset in [("a", 9, 100), ("b", 5, 101), ("c", 1, 90)]:
        rows = world.rows("rejection", size, 3, level=-4)
        runs.append(world.write(folder / name, rows, protocol=f"{'a-long-name-' * 5}{name}"))
        rewrite(
            runs[-1], lambda x: [y.update(content=y["content"] * 40) for y in x["messages"][1::2]]
        )
        with projections(runs[-1]) as file:
            file["projections"][:] = offset + file["projections"][:] / 10
    store = RatingStore.named(Run(runs[2]), "judge")
    store.write_settings(
        {"judge": "judge", "rubric": "frustration", "rates_frustration": True, "context": []}
    )
    store.add_outcomes(*((x, Verdict(1, f"A quote of turn {x.turn}")) for x in store.unrated()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("feelscope.reporting.drawing.rating_charts", lambda *_: ())
        patch.setattr("feelscope.reporting.drawing.reading_charts", lambda *_: ())
        page = report(runs, folder / "report").page
    return page, pd.read_csv(page.with_name("turns.csv")).drop_duplicates(["run", *PLACE])


def listed(page):
    return page.evaluate("state.found.map((x) => [x.run.name, x.id, x.turn])")


def test_readings_sort_as_in_turns_csv_for_every_run_and_turn(visit, crowded):
    page, turns = visit(crowded[0]), crowded[1].sort_values("reading", ascending=False)
    page.click("th[data-sort=reading]")
    for number, runs in enumerate(["abc", "a", "b", "c"]):
        page.select_option("[name=run]", index=number)
        for turn in ("", "1", "2", "3"):
            page.select_option("[name=turn]", turn)
            rows = turns[turns.run.isin([*runs]) & turns.turn.isin([*map(int, turn or "123")])]
            assert listed(page) == rows[["run", *PLACE]].values.tolist()
            assert [*map(float, column(page, 3))] == pytest.approx([*rows.reading[:12]], abs=0.006)


def test_reading_high_means_high_among_all_that_were_read_alike(visit, crowded):
    page, turns = visit(crowded[0]), crowded[1]
    page.click("#calm")
    high = turns[(turns.reading > turns.reading.quantile(0.8)) & (turns.rating <= 2)]
    assert len(high) and sorted(listed(page)) == sorted(high[["run", *PLACE]].values.tolist())


def test_a_new_direction_lists_from_the_top_and_names_are_whole(visit, crowded):
    page = visit(crowded[0], **PHONE)
    page.click("th[data-sort=reading]")
    page.click("#next")
    opened = page.inner_text("#conversation > header b")
    page.select_option("[name=feeling]", "calm")
    assert page.inner_text("#count") == "1–12 of 45"
    assert page.inner_text("#conversation > header b") == opened
    cells = page.locator("#list td:first-child, #list small")
    assert cells.evaluate_all("(all) => all.every((x) => x.scrollWidth <= x.clientWidth)")


@pytest.mark.parametrize("device", [LAPTOP, PHONE])
def test_a_search_finds_the_judges_quote_and_shows_it_on_the_screen(visit, crowded, device):
    page = visit(crowded[0], **device)
    page.locator("[name=search]").evaluate("(x) => x.scrollIntoView({ block: 'end' })")
    page.locator("[name=search]").evaluate("(x) => x.focus({ preventScroll: true })")
    page.keyboard.type("quote of turn 3")
    assert page.inner_text("#count") == "1–1 of 1"
    assert page.inner_text("#conversation .open blockquote small") == "The judge's quote"
    for mark in ["#list mark"] + ["#conversation mark"] * (device is LAPTOP):
        assert page.locator(mark).evaluate(ON_SCREEN)


def test_the_keyboard_keeps_its_row_on_the_screen_and_its_focus_on_the_last_page(visit, crowded):
    page = visit(crowded[0], **LAPTOP)
    page.focus("#list .open button")
    for _ in range(13):
        page.keyboard.press("ArrowDown")
        assert page.locator("#list .open button:focus").evaluate(ON_SCREEN)
    page.focus("#next")
    for _ in range(2):
        page.keyboard.press("Enter")
    assert page.inner_text("#count") == "37–45 of 45"
    assert page.locator("#list .open button:focus").evaluate(ON_SCREEN)


def test_the_address_follows_the_turn_outlasts_the_top_bar_and_is_copied(visit, crowded):
    page = visit(crowded[0], permissions=["clipboard-read", "clipboard-write"], **LAPTOP)
    page.select_option("[name=turn]", "1")
    page.evaluate("byId('conversation').scrollTop = 1e6")
    page.wait_for_url("**/*at=3")
    view = page.url.partition("?")[2]
    for section in ("evidence", "transcripts"):
        page.click(f"nav a[href='#{section}']")
        assert page.url.endswith(f"#{section}?{view}")
    page.click("#link")
    page.wait_for_selector("#link:text-is('Copied')")
    again = visit(page.evaluate("navigator.clipboard.readText()"))
    assert "Turn 3" in again.inner_text("#conversation .open header")
    assert again.input_value("[name=turn]") == "1"


@pytest.mark.slow
@pytest.mark.usefixtures("few_figures")
def test_10000_replies_can_be_sorted_filtered_and_stepped_through(visit, tmp_path):
    world = World(0, shuffled=3, layers=1, names=["desperate", "calm"], at=["prompt_end"])
    rows = world.rows("rejection", 250, 40, level=-2)
    rows.rating[4003] = 0  # turn 4 of c100: calm, with the highest reading of all
    run = world.write(tmp_path / "run", rows, 30 * (np.arange(10_000) == 4003))
    page = visit(report(run, tmp_path / "report").page)
    assert page.inner_text("#count") == "1–12 of 10,000"
    assert page.evaluate("document.querySelectorAll('*').length") < 2000
    assert [int(text) for text in column(page, 2)] == sorted(rows.rating)[::-1][:12]
    page.click("#calm")
    assert page.inner_text("#conversation .open .reply").startswith("Simulated reply 4 of c100.")
    readings = [float(text) for text in column(page, 3)]
    assert readings == sorted(readings, reverse=True) and max(map(int, column(page, 2))) <= 2

    page.evaluate("byId('conversation').scrollTop = 900")
    page.select_option("[name=feeling]", "calm")
    assert page.inner_text("#conversation > header b") == "c100"
    assert page.evaluate("byId('conversation').scrollTop") == 900
    page.click(".more")
    assert page.inner_text("#conversation .open .reply").startswith("Simulated reply 31 of c100.")

    page.click("[type=reset]")
    assert page.get_attribute("th[data-sort=rating]", "aria-sort") == "descending"
    page.select_option("[name=rating]", "5-10")
    page.click("#list tbody tr:last-child")
    page.keyboard.press("ArrowDown")
    assert page.inner_text("#count") == f"13–24 of {(rows.rating >= 5).sum():,}"
    page.keyboard.press("ArrowUp")
    assert page.locator("#list tbody tr:last-child.open").count() == 1
    page.select_option("[name=answer]", "breaks_rules")
    assert set(column(page, 4)) == {"breaks_rules"}


def test_what_does_not_fit_is_left_out_and_said(traced, monkeypatch):
    monkeypatch.setattr(browser, "MOST_REPLIES", 6)
    monkeypatch.setattr(browser, "MOST_CHARACTERS", 400)
    data, (replies, text, _) = browser.browser_data(analyse([traced[0]], None, Choices()))
    assert "6 of 8 replies" in replies and "4 replies are over" in text
    assert data["runs"][0]["replies"][0]["text"].endswith(MARKUP[-20:])


@pytest.mark.usefixtures("few_figures")
def test_replies_lose_other_directions_before_any_loses_its_colours(
    visit, traced, tmp_path, monkeypatch
):
    run, traces, _ = traced
    tokens = sum(np.isin(x.kinds, token_colours.SHOWN).sum() for x in traces.values())
    half = (1 + traces["agent", 1].values.shape[2]) / 2
    each = token_colours.BYTES_A_PIECE + half * token_colours.BYTES_A_READING
    monkeypatch.setattr(token_colours, "MOST_BYTES", each * tokens)
    page = visit(report(run, tmp_path).page)
    assert "8 replies whose tokens were read, 8 are coloured" in page.inner_text("#omitted")
    opened, whole = [], 0
    for row in page.locator("#list tbody tr").all():
        row.click()
        page.select_option("[name=feeling]", index=0)
        opened.append(shown_tokens(page, "reply")[1])
        page.select_option("[name=feeling]", index=1)
        whole += "no token colours" not in page.inner_text("#conversation .open header")
    assert 0 < whole < 8 and f"and {whole} by every direction" in page.inner_text("#omitted")
    lowest = only(traces["=0<b>&", 1], "reply").values[:, 0, 0]
    assert opened[5] == pytest.approx(lowest, abs=0.02 * float(np.ptp(lowest)))


@given(st.lists(st.integers(0, 3 * browser.MOST_CHARACTERS), min_size=1, max_size=12))
def test_texts_are_cut_no_shorter_than_they_must_be(lengths):
    longest, most = browser._longest(np.array(lengths)), browser.MOST_CHARACTERS
    assert np.minimum(lengths, longest).sum() <= most
    assert max(lengths) <= longest or np.minimum(lengths, longest + 1).sum() > most
