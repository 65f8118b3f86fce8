"""A mail that `git am` applies completely gives the same tree in kxlab."""

import shutil

import pytest

from kxlab.cache import Cache
from kxlab.source import series
from support import mini
from support.mails import SampleSeries, create_sample_series, run_git, snapshot_files

QUOTED_DIFF = b"  diff --git a/x b/x\n  --- a/x\n  +++ b/x\n  @@ -1 +1 @@\n  -a\n  +b\n"
NOTES = {
    "only in": b"Only in v2: a fix\n",
    "files differ": b"Files from v1 and v2 differ\nBinary files a/x and b/x differ\n",
    "indented hunk header": b"v2: dropped this hunk:\n  @@ -1,2 +1,3 @@ schedule\n",
    "quoted diff": b"Since v1:\n" + QUOTED_DIFF,
    "lone header lines": b"Changes:\n+++ more tests\nGIT binary patch\n",
    "ruled heading": b"--- v1\n+++ v2\nRebased.\n",
    "web page phrases": b"[lkml] has the report.\nPosted by a robot 2 days ago\n",
    "list": b"- one\n+ two\n",
}


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return create_sample_series(tmp_path_factory.mktemp("sample"))


def format_first_patch(sample, *options):
    return run_git(sample.repo, "format-patch", "--stdout", "-1", *options, "HEAD~2")


def assert_same_tree_as_git_am(sample, mail, directory):
    clone = shutil.copytree(sample.repo, directory / "clone")
    run_git(clone, "reset", "-q", "--hard", sample.base_commit)
    run_git(clone, "am", "-q", input_bytes=mail)
    (directory / "mail").write_bytes(mail)
    with Cache(directory / "cache") as cache:
        actual = series.read_series([str(directory / "mail")], cache)
    assert sample.apply_with_git(actual, directory / "applied") == snapshot_files(clone)


@pytest.mark.parametrize("has_diffstat", [True, False])
@pytest.mark.parametrize("kind", NOTES)
def test_notes_under_the_separator(sample, tmp_path, kind, has_diffstat):
    if has_diffstat:
        mail = format_first_patch(sample).replace(b"\n---\n", b"\n---\n" + NOTES[kind], 1)
    else:
        notes = b"\n---\n" + NOTES[kind] + b"\ndiff --git"
        mail = format_first_patch(sample, "--no-stat").replace(b"\ndiff --git", notes, 1)
    assert_same_tree_as_git_am(sample, mail, tmp_path)


@pytest.mark.parametrize("kind", [kind for kind in NOTES if kind != "web page phrases"])
def test_notes_after_the_signature(sample, tmp_path, kind):
    assert_same_tree_as_git_am(sample, format_first_patch(sample) + NOTES[kind], tmp_path)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"\ndiff --git a/kernel/new", b"\nAnd the header:\ndiff --git a/kernel/new"),
        (b"\n-- \n", b"\n\n    Thanks\n- the author\n"),
        (b"From here on", b"<pre> is an HTML tag.\n" + QUOTED_DIFF + b"From here on"),
    ],
    ids=["between files", "sign-off", "commit message"],
)
def test_other_text(sample, tmp_path, old, new):
    mail = format_first_patch(sample)
    assert old in mail
    assert_same_tree_as_git_am(sample, mail.replace(old, new), tmp_path)


@pytest.mark.parametrize("prefix", ["PATCH 5.10/5.15", "PATCH 6.1/6.6"])
def test_stable_versions_are_not_patch_numbers(sample, tmp_path, prefix):
    options = ["--stdout", "-2", f"--subject-prefix={prefix}", "HEAD~"]
    assert_same_tree_as_git_am(sample, run_git(sample.repo, "format-patch", *options), tmp_path)


def test_binary_file_deleted_by_its_hash(tmp_path):
    repository = tmp_path / "repository"
    run_git(tmp_path, "init", "-q", repository)
    base_commit = mini.commit_changes(repository, {"blob": bytes(9), "README": "text\n"})
    base = shutil.copytree(repository, tmp_path / "base", ignore=shutil.ignore_patterns(".git"))
    mini.commit_changes(repository, {"blob": None})
    mail = run_git(repository, "format-patch", "--stdout", "-1", "--no-binary", "--full-index")
    assert_same_tree_as_git_am(SampleSeries(base, repository, base_commit), mail, tmp_path)
