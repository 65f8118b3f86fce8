"""The HTML page, in a real browser."""

import shutil

import pytest
from msgspec.structs import replace
from playwright.sync_api import sync_playwright

from kxlab.model.findings import Finding, Kind
from kxlab.report import html
from support.results import (
    ARCHES,
    EXECUTED,
    HUNKS,
    NOT_BUILT,
    create_failing_result,
    create_injected_result,
    create_passing_result,
    create_target,
)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    context = browser.new_context(offline=True, viewport={"width": 1280, "height": 900})
    yield context.new_page()
    context.close()


def test_the_page_makes_no_requests_and_logs_no_console_messages(page):
    events = []
    page.on("request", events.append)
    page.on("console", events.append)
    page.set_content(html.render_report(create_failing_result()))
    assert page.inner_text("h1").startswith("kxlab FAIL")
    assert events == []


def test_the_page_follows_the_colour_scheme(page):
    page.set_content(html.render_report(create_passing_result()))
    for scheme, is_dark in (("light", False), ("dark", True)):
        page.emulate_media(color_scheme=scheme)
        foreground, background = page.evaluate(
            "['color', 'backgroundColor']"
            ".map(p => +getComputedStyle(document.body)[p].match(/\\d+/))"
        )
        assert (foreground - background if is_dark else background - foreground) > 180


def test_bars_have_the_correct_scale_and_direction(page):
    page.set_content(html.render_report(create_passing_result()))
    chart = page.locator("#changes figure").first
    largest_bar, _, smaller_bar, _, negative_bar = (
        bar.bounding_box() for bar in chart.locator("rect").all()
    )
    assert largest_bar["width"] == pytest.approx(3 * smaller_bar["width"], abs=1)
    assert negative_bar["x"] + negative_bar["width"] == pytest.approx(largest_bar["x"], abs=1)
    assert "+300 (+0.01%)" in chart.inner_text()


def test_each_hunk_says_where_it_was_compiled_and_whether_it_ran(page):
    page.set_content(html.render_report(create_passing_result()))
    assert [hunk.locator(".mark").all_inner_texts() for hunk in page.locator(".hunk").all()] == [
        [f"compiled on {', '.join(ARCHES)}", f"ran on {', '.join(ARCHES)}, in boot, switch"],
        ["compiled on x86_64", "did not run"],
        ["not compiled needs CONFIG_TOY"],
    ]


@pytest.mark.parametrize(
    "finding",
    [
        Finding(Kind.WARNING, "n is unused", path="drivers/toy.c", line=8),
        Finding(Kind.BOOT, "n is unused", ("report (mm/x.c:7)", "probe (drivers/toy.c:8)")),
    ],
    ids=["fields", "stack"],
)
def test_a_finding_is_shown_below_its_line(page, finding):
    result = create_passing_result(targets=(create_target(findings=(finding,)),))
    page.set_content(html.render_report(result))
    page.get_by_text("in the patch").click()
    annotation = page.locator(".annotation:target")
    assert annotation.inner_text().startswith("drivers/toy.c:8: n is unused")
    assert annotation.evaluate("e => e.previousElementSibling.textContent") == "8+\tn = 1;"


def test_a_long_series_expands_only_the_files_that_need_attention(page):
    hunks = tuple(replace(HUNKS[2], path=f"drivers/toy{index}.c") for index in range(30))
    finding = Finding(Kind.WARNING, "far from the hunk", path="drivers/toy4.c", line=900)
    result = create_passing_result(
        change=replace(create_passing_result().change, hunks=hunks, patches=("toy: fix",) * 30),
        coverage=(*[EXECUTED] * 29, NOT_BUILT),
        targets=(create_target(findings=(finding,), coverage=()),),
    )
    page.set_content(html.render_report(result))
    open_paths = page.locator(".file[open] > summary code").all_inner_texts()
    assert open_paths == ["drivers/toy4.c", "drivers/toy29.c"]
    assert "toy4.c:900: far from the hunk" in page.inner_text("#patch")


@pytest.mark.parametrize(
    ("title", "content"),
    [
        ("Instructions of switch by function", "-90.0"),
        ("__schedule", "-call <finish_task_switch>"),
        ("smoke boot, patched: pass", "Run /init as init process"),
    ],
)
def test_details_expand_on_click(page, title, content):
    page.set_content(html.render_report(create_passing_result()))
    page.locator(".target > summary").first.click()
    summary = page.locator(".target").first.locator("summary").get_by_text(title, exact=True)
    assert content not in page.inner_text("#targets").replace("-90.0 (gone)", "")
    summary.click()
    assert content in page.inner_text("#targets").replace("-90.0 (gone)", "")


def test_the_page_fits_a_narrow_viewport(page):
    page.set_viewport_size({"width": 380, "height": 800})
    page.set_content(html.render_report(create_failing_result()))
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_injected_text_adds_no_element_or_attribute(page):
    list_names_script = (
        "[...document.querySelectorAll('*')].flatMap(e => [e.tagName, ...e.getAttributeNames()])"
    )
    page.set_content(html.render_report(create_failing_result()))
    expected_names = set(page.evaluate(list_names_script))
    page.set_content(html.render_report(create_injected_result()))
    assert set(page.evaluate(list_names_script)) == expected_names
    assert "<script>alert(1)</script>" in page.inner_text("h1")
