"""Input that would apply partially or incorrectly is rejected, and the error names the cause."""

import gzip
import re

import pytest

from kxlab.cache import Cache
from kxlab.errors import InputError
from kxlab.source import series
from kxlab.source.patches import diff, files
from support import mini
from support.mails import create_mail, create_mbox, create_sample_series, run_git

MINIMAL_DIFF = b"--- a/f\n+++ b/f\n@@ -1 +1 @@\n-a\n+b\n"


@pytest.fixture(scope="module")
def patches(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sample")
    return create_sample_series(directory).format_patches(directory / "out", "--cover-letter")


@pytest.fixture
def read_series(tmp_path):
    """Read a series from paths. A bytes argument is first written to a file."""

    def create_argument(patch_input):
        if isinstance(patch_input, bytes):
            (tmp_path / "input").write_bytes(patch_input)
            return str(tmp_path / "input")
        return str(patch_input)

    with Cache(tmp_path / "cache") as cache:
        yield lambda *arguments: series.read_series(
            [create_argument(argument) for argument in arguments], cache
        )


def create_replacer(old, new):
    return lambda data: data.replace(old, new)


CORRUPTIONS = {
    "leading space lost": (lambda data: re.sub(rb"\n[ \t]+", b"\n", data), "whitespace damage"),
    "no-break spaces": (create_replacer(b"\n \t", "\n\xa0\t".encode()), "whitespace damage"),
    "padded": (lambda data: re.sub(rb"(?<=.)\n", b"  \n", data), "padded with spaces"),
    "wrapped": (create_replacer(b"count = 3", b"count =\n3"), "whitespace damage"),
    "line lost": (create_replacer(b" \tline(2);\n", b""), "truncated"),
    "line added": (create_replacer(b"+/* no newline */\n", b"+one\n+two\n"), "longer than"),
    "hunk indented": (create_replacer(b"\n@@ -30", b"\n @@ -30"), "git would skip it"),
    "gap before a hunk": (create_replacer(b"\n@@ -30", b"\n\n@@ -30"), "git would skip it"),
    "first file indented": (
        lambda data: re.sub(
            rb"(?s)diff --git a/kernel/core.*?(?=diff --git)",
            lambda match: b"".join(b" " + line for line in match[0].splitlines(True)),
            data,
        ),
        "git would skip it",
    ),
    "quoted": (lambda data: re.sub(rb"(?m)^", b"> ", data), "indented or quoted"),
    "html": (lambda data: b"<!DOCTYPE html><pre>\n" + data, "saved web page"),
    "page as text": (lambda data: b"list\n help / color / mirror / Atom feed\n" + data, "web page"),
    "empty": (lambda data: b"", "contains no patch"),
    "only the message": (lambda data: data[: data.index(b"diff --git")], "contains no patch"),
}


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_a_corrupt_patch_is_rejected(read_series, patches, kind):
    corrupt_patch, expected_message = CORRUPTIONS[kind]
    with pytest.raises(InputError, match=expected_message) as exception_info:
        read_series(corrupt_patch(patches[1].read_bytes()))
    assert "Message-ID" in exception_info.value.hint


@pytest.mark.parametrize("patch_number", [1, 2])
def test_truncation_at_a_line_never_gives_a_partial_diff(patches, patch_number):
    lines = patches[patch_number].read_bytes().splitlines(keepends=True)
    complete_diff = diff.extract_diff("p", b"".join(lines))
    accepted = set()
    for count in range(len(lines)):
        try:
            accepted.add(diff.extract_diff("p", b"".join(lines[:count])))
        except InputError:
            continue
    # Truncation of only the final "\ No newline" marker is undetectable.
    assert accepted - {complete_diff.removesuffix(b"\\ No newline at end of file\n")} <= {
        complete_diff
    }
    assert complete_diff in accepted


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (MINIMAL_DIFF + b"Only in b: new.c\n", "omits a file's content"),
        (b"diff --git a/x b/x\nindex 1..2\nBinary files a/x and b/x differ\n", "omits a file"),
        (b"--- a/f\n+++ b/f\n@@ -5,0 +6 @@\n+b\n", "no context lines"),
        (b"@@ -1 +1 @@\n-a\n+b\n" + MINIMAL_DIFF, "git would skip it"),
        (MINIMAL_DIFF + b"Or rather:\n" + MINIMAL_DIFF, "middle of the diff"),
        (
            b"Subject: [PATCH] one\n\n---\n" + MINIMAL_DIFF + b"wrapped\n" + MINIMAL_DIFF,
            "middle of the diff",
        ),
        (MINIMAL_DIFF + b"Binary files a/x and b/x differ\n", "omits a file's content"),
        (b"\x1b[1m" + MINIMAL_DIFF, "colour codes"),
        (gzip.compress(MINIMAL_DIFF)[:-9], "damaged"),
    ],
)
def test_diffs_that_git_would_misread(read_series, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_series(text)


def test_incomplete_series(read_series, patches, tmp_path):
    cover, first, _, third = patches
    with pytest.raises(InputError, match=r"missing 2/3$"):
        read_series(first, third)
    with pytest.raises(InputError, match=r"missing 2/3, 3/3$"):
        read_series(cover, first)
    with pytest.raises(InputError, match=r"missing 2/3$"):
        read_series(first.read_bytes() + third.read_bytes())
    (tmp_path / "directory").mkdir()
    (tmp_path / "directory" / first.name).write_bytes(first.read_bytes())
    with pytest.raises(InputError, match=r"missing 2/3, 3/3$"):
        read_series(tmp_path / "directory")


def test_an_explicit_subrange_is_accepted_with_a_warning(read_series, patches, caplog):
    assert len(read_series(*patches[1:3]).patches) == 2
    assert "without 3/3" in caplog.text


@pytest.mark.parametrize(
    ("subjects", "expected_message"),
    [
        (["[PATCH v2] one", "[PATCH] another"], "does not look like an older version"),
        (["[PATCH] one", "[PATCH] one"], "twice"),
        (["Re: [PATCH] one", "Re: [PATCH] one"], "only replies"),
    ],
)
def test_ambiguous_mailboxes(read_series, subjects, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_series(
            create_mbox(
                create_mail(subject, MINIMAL_DIFF, f"m{index}")
                for index, subject in enumerate(subjects)
            )
        )


def test_paths_without_patches_are_rejected(read_series, tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_series(tmp_path / "absent.patch")
    with pytest.raises(InputError, match="contains no patch"):
        read_series(tmp_path)
    (tmp_path / "series").write_text("one.patch -x\n")
    with pytest.raises(InputError, match="line 1"):
        read_series(tmp_path)


def test_size_limit(read_series):
    with pytest.raises(InputError, match="limit of 64 MiB"):
        read_series(gzip.compress(bytes(2**20)) * 10_000)
    with pytest.raises(InputError, match="limit of 64 MiB"):
        read_series("/dev/zero")


@pytest.mark.parametrize(
    ("count", "limit"), [(files.MAX_PATCHES + 1, "patches"), (files.MAX_MAILS + 1, "mails")]
)
def test_count_limits(read_series, count, limit):
    with pytest.raises(InputError, match=f"limit of {count - 1} {limit}"):
        read_series(create_mbox([b"Subject: [PATCH] one\n\n" + MINIMAL_DIFF] * count))


@pytest.mark.parametrize("options", [["-D"], ["-D", "--no-signature"], ["-D", "-B"]], ids=" ".join)
@pytest.mark.parametrize("new_text", [None, "other\n" * 200], ids=["deletion", "rewrite"])
def test_irreversible_delete_names_the_option(read_series, tmp_path, options, new_text):
    repository = tmp_path / "repository"
    run_git(tmp_path, "init", "-q", repository)
    mini.commit_changes(repository, {"file.c": "line\n" * 200})
    mini.commit_changes(repository, {"file.c": new_text})
    patch = run_git(repository, "format-patch", "--stdout", "-1", *options)
    if new_text and "-B" not in options:
        assert len(read_series(patch).patches) == 1
    else:
        with pytest.raises(InputError, match="format-patch -D"):
            read_series(patch)


@pytest.mark.parametrize(
    ("first_run", "second_run", "options"),
    [
        (["old", "two"], ["new", "two"], []),
        (["one", "old"], ["one", "new"], ["--cover-letter"]),
        (["old", "two"], ["new", "two", "three"], []),
        (["old"], ["new"], ["--cover-letter"]),
    ],
)
def test_two_files_with_one_number_are_named(read_series, tmp_path, first_run, second_run, options):
    for index, subjects in enumerate((first_run, second_run)):
        repository = tmp_path / f"repository{index}"
        run_git(tmp_path, "init", "-q", repository)
        for subject in ("base", *subjects):
            mini.commit_changes(repository, {subject: "text\n"}, subject)
        run_git(repository, "format-patch", f"-{len(subjects)}", "-o", tmp_path / "out", *options)
    with pytest.raises(InputError, match="two patches claim number") as exception_info:
        read_series(tmp_path / "out")
    assert "-old.patch" in str(exception_info.value)
    assert "-new.patch" in str(exception_info.value)
