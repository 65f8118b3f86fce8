"""A backport is recognised by its commit message, in every form of input."""

import pytest

from kxlab.cache import Cache
from kxlab.source import history
from kxlab.source.patches.backports import names_upstream_commit
from kxlab.source.resolution import SourceOptions, resolve_sources
from kxlab.source.series import read_series
from kxlab.source.store import SourceStore
from support import mini
from support.mails import create_mail

SHA = "0123456789abcdef0123456789abcdef01234567"
MARKER = f"commit {SHA} upstream."
DIFF = "--- a/kernel/a.c\n+++ b/kernel/a.c\n@@ -1 +1 @@\n-int a;\n+int b;\n"


@pytest.mark.parametrize(
    "text",
    [
        MARKER,
        f"Commit {SHA} upstream\r",
        f'commit {SHA[:12]} ("net: fix a leak") upstream.',
        f"{MARKER}\nThe body follows without a blank line.",
        f"[ Upstream commit {SHA} ]",
        f"[upstream commit {SHA}]\nThe body.",
        f"[ commit {SHA} upstream ]",
        f"Upstream commit {SHA}.",
        f"Signed-off-by: A\n(cherry picked from commit {SHA})\nSigned-off-by: B",
        f"(backported from commit {SHA} linux-next)",
        f"Git-commit: {SHA}",
        f"Origin: https://git.kernel.org/linus/{SHA}",
    ],
)
def test_an_upstream_marker_is_recognised(text):
    assert names_upstream_commit(f"net: fix a leak\n\n{text}\n\nMore text.\n")


@pytest.mark.parametrize(
    "text",
    [
        f'Fixes: {SHA[:12]} ("net: add a leak")',
        f"This reverts commit {SHA} which is\n{MARKER}",
        f'Upstream commit {SHA[:12]} ("net: add a leak")\nintroduced a leak.',
        f"commit {SHA} upstream added a leak.",
        f"The leak came with upstream commit {SHA}.",
        f"> [ Upstream commit {SHA} ]",
        f"    {MARKER}",
        f"commit {SHA}",
        "commit TBD upstream.",
    ],
)
def test_a_mention_of_a_commit_is_not_a_marker(text):
    assert not names_upstream_commit(f"net: fix a leak\n\n{text}\n\nMore text.\n")


@pytest.mark.parametrize(
    ("data", "quilt_options", "expected"),
    [
        (create_mail("[PATCH] a", f"{MARKER}\n\n---\n{DIFF}".encode(), "id"), "", True),
        (f"Subject: a\nGit-commit: {SHA}\n\nText.\n---\n{DIFF}", "", True),
        (f"{MARKER}\n\n{DIFF}", "", True),
        (f"commit {SHA}\nAuthor: A\n\n    a\n\n    {MARKER}\n\n{DIFF}", "", True),
        (f"{MARKER}\n\n{DIFF}", "-R", False),
        (f"Subject: a\n\nText.\n---\n\n{MARKER}\n\n{DIFF}", "", False),
        (DIFF, "", False),
    ],
    ids=["base64", "header", "plain diff", "git show", "reversed", "below ---", "no message"],
)
def test_a_patch_file_is_a_backport_by_its_message(tmp_path, data, quilt_options, expected):
    mini.edit_files(tmp_path, {"a.patch": data, "series": f"a.patch {quilt_options}\n"})
    with Cache(tmp_path / "cache") as cache:
        [patch] = read_series([str(tmp_path / "series")], cache).patches
    assert patch.is_backport == expected


@pytest.mark.parametrize("form", ["commits", "patches"])
def test_each_revision_says_whether_it_is_a_backport(tmp_path, form):
    tree = mini.create_repository(tmp_path / "tree")
    mini.commit_changes(tree, {"kernel/a.c": "int a;\n"}, f"Add a\n\n{MARKER}")
    mini.commit_changes(tree, {"kernel/b.c": "int b;\n"}, f"Add b\n\nFixes: {SHA}")
    patches = mini.run_git(tree, "format-patch", "-2", "-o", tmp_path / "patches").split()
    options = SourceOptions(
        str(tree), "HEAD~2", patches=tuple(patches if form == "patches" else ())
    )
    with Cache(tmp_path / "cache") as cache:
        source_store = SourceStore(cache)
        resolved = resolve_sources(options, source_store, lambda *_: None)
        revisions = history.list_revisions(resolved, source_store)
    assert [revision.is_backport for revision in revisions] == [True, False]
