"""Text from patches and guests is escaped in every field and every format."""

import re
import unicodedata
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from kxlab.report import compare, cover, html, junit, markdown, size, terminal
from kxlab.report.escaping import escape_text
from support.results import (
    INJECTION_TEXT,
    append_to_strings,
    create_failing_result,
    create_injected_result,
)

RENDERERS = {
    "terminal": terminal.render_report,
    "verbose terminal": lambda result: terminal.render_report(result, verbose=True),
    "verbose cover": lambda result: cover.render_report(result, verbose=True),
    "markdown": markdown.render_report,
    "short markdown": lambda result: markdown.render_report(result, 9000),
    "cover": cover.render_report,
    "junit": junit.render_report,
    "html": html.render_report,
    "size": lambda result: size.render_report(result.targets[0].size),
    "compare": lambda result: compare.render_report(create_failing_result(), result),
}
MARKUP_FRAGMENTS = [*INJECTION_TEXT.split(" "), *"`|\\\n\t :#[-*1.", "  ", "\u00a0", "+", "1)"]
markup_texts = st.lists(st.sampled_from(MARKUP_FRAGMENTS), max_size=8).map("".join)


def assert_no_control_sequences(text):
    assert not {character for character in text if unicodedata.category(character) == "Cc"} - {
        "\n",
        "\t",
    }
    assert "\u202e" not in text
    assert not re.search(r"(?m)^\s*::|##(vso)?\[", text)


def assert_only_text(document):
    """Outside code, `document` has only kxlab's markup and no GitHub autolinks."""
    for block in MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(document):
        assert block.type not in ("hr", "ordered_list_open", "blockquote_open", "code_block")
        assert block.tag != "h1"
        if block.type == "html_block":
            assert re.fullmatch(
                r"<details><summary>[\w ,]+</summary>\n|</details>\n", block.content
            )
        for token in block.children or ():
            assert token.type in ("text", "code_inline")
            if token.type == "text":
                assert not re.search(r"[@#<$`]|://|www\.|GH-\d|:\w+:|[0-9a-f]{7}", token.content)


@pytest.mark.parametrize("name", RENDERERS)
def test_no_control_character_or_runner_command(name):
    text = RENDERERS[name](create_injected_result())
    assert "EVIL" in text
    assert_no_control_sequences(text)


@pytest.mark.parametrize("limit", [9000, markdown.COMMENT_LIMIT, 10**7])
def test_markdown_has_no_injected_markup_or_mention(limit):
    assert_only_text(markdown.render_report(create_injected_result(), limit))


@settings(deadline=None, max_examples=40)
@given(markup_texts)
def test_any_combination_of_markup_is_escaped(text):
    result = append_to_strings(create_failing_result(), text)
    assert_only_text(markdown.render_report(result))
    assert_only_text(f"- {markdown.escape_inline(text)}")
    assert_no_control_sequences(terminal.render_report(result))
    assert_no_control_sequences(cover_letter := cover.render_report(result))
    assert max(map(len, cover_letter.splitlines())) <= 72


def test_injected_text_cannot_spoof_the_verdict_line():
    lines = terminal.render_report(create_injected_result()).splitlines()
    assert [line for line in lines if line.startswith(("PASS", "FAIL"))] == [lines[0]] * 2


@pytest.mark.parametrize("verbose", [False, True])
def test_cover_letter_is_narrow_ascii_with_no_diff_or_trailer(verbose):
    text = cover.render_report(create_injected_result(), verbose)
    assert verbose or len(text.splitlines()) <= 15
    assert text.isascii()
    assert max(map(len, text.expandtabs().splitlines())) <= 72
    assert not re.search(r"(?m)^(---|diff |Acked-by)", text)


def test_junit_stays_well_formed():
    root = ElementTree.fromstring(junit.render_report(create_injected_result()))
    expected_tags = {
        "testsuites",
        "testsuite",
        "testcase",
        "failure",
        "error",
        "skipped",
        "system-out",
    }
    assert {element.tag for element in root.iter()} == expected_tags


def test_ordinary_text_is_not_escaped():
    text = "std::vector ## x\n\tnaïve 日本語"
    assert escape_text(text) == text
