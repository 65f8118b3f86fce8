"""Diagnostics for misplaced hunks, rejected patches and missing prerequisites."""

import re

import pytest

from kxlab.cache import Cache
from kxlab.errors import InputError
from kxlab.source.resolution import SourceOptions, resolve_sources
from kxlab.source.store import SourceStore
from support import mini

PATH = "fs/read.c"
BODY = "{\n\tone();\n\ttwo();\n\tthree();\n\tfour();\n\tfive();\n\tsix();\n\tseven();\n}\n\n"
FIXED_BODY = BODY.replace("four", "fixed")
READ = "ssize_t vfs_iter_read(struct file *file,\n\t\tloff_t *position)\n"
IOCB_READ = "ssize_t vfs_iocb_iter_read(struct file *file,\n\t\tloff_t *position)\n"


@pytest.fixture
def tree(tmp_path):
    return mini.create_repository(tmp_path / "linux")


@pytest.fixture
def source_store(tmp_path):
    with Cache(tmp_path / "cache") as cache:
        yield SourceStore(cache)


@pytest.fixture
def select_sources(tree, source_store):
    def select_sources(*patches, prereqs=(), base=""):
        patches, prereqs = tuple(map(str, patches)), tuple(map(str, prereqs))
        return resolve_sources(
            SourceOptions(str(tree), base, patches=patches, prereqs=prereqs), source_store, None
        )

    return select_sources


def commit_patch(tree, changes, subject="fix", *options):
    """Commit `changes`, and return the commit's patch file."""
    mini.commit_changes(tree, changes, subject)
    path = tree.parent / f"{subject}.patch"
    mini.run_git(tree, "format-patch", "-1", f"--output={path}", *options)
    return path


@pytest.mark.parametrize(
    ("intended_signature", "other_signature", "expected", "actual"),
    [
        (READ, IOCB_READ, "vfs_iter_read", "vfs_iocb_iter_read"),
        (
            "SYSCALL_DEFINE1(read, int, fd)\n",
            "SYSCALL_DEFINE1(pread, int, fd)\n",
            "SYSCALL_DEFINE1(read)",
            "SYSCALL_DEFINE1(pread)",
        ),
    ],
)
@pytest.mark.parametrize("offset", [0, 5])
def test_misplaced_hunk_names_both_functions(
    tree, select_sources, intended_signature, other_signature, expected, actual, offset
):
    mini.commit_changes(tree, {PATH: intended_signature + BODY})
    patch = commit_patch(tree, {PATH: intended_signature + FIXED_BODY})
    mini.commit_changes(
        tree, {PATH: "\n" * offset + other_signature + BODY + intended_signature + BODY}
    )
    (note,) = select_sources(patch).change.notes
    assert f"hunk 1 of {PATH} names {expected} in its @@ line, but was applied in {actual}," in note


def test_misplaced_hunk_in_an_initialiser(tree, select_sources):
    first, second = (f"static const struct ops {name}_ops = " for name in ("read", "write"))
    mini.commit_changes(tree, {PATH: first + BODY})
    patch = commit_patch(tree, {PATH: first + FIXED_BODY})
    mini.commit_changes(tree, {PATH: second + BODY + first + BODY})
    (note,) = select_sources(patch).change.notes
    assert re.search("names read_ops .* applied in write_ops", note)


def test_hunks_in_their_intended_functions_give_no_note(tree, select_sources):
    other_body = BODY.replace("(", "(1")
    original = READ + BODY + IOCB_READ + other_body
    mini.commit_changes(tree, {PATH: original})
    longer_body = BODY.replace("\tfour();\n", "\tmore();\n" * 30)
    patch = commit_patch(
        tree, {PATH: READ + longer_body + IOCB_READ + other_body.replace("four", "x")}
    )
    mini.commit_changes(
        tree, {PATH: "int count;\n" * 20 + original.replace("struct file", "struct kiocb")}
    )
    assert select_sources(patch).change.notes == ()


def test_note_is_in_the_result_and_stdout(tree, tmp_path):
    mini.commit_changes(tree, {PATH: READ + BODY})
    patch = commit_patch(tree, {PATH: READ + FIXED_BODY})
    mini.commit_changes(tree, {PATH: IOCB_READ + BODY + READ + BODY})
    completed_run = mini.run_change(tmp_path, "--tree", tree, "--patch", patch, "--arch", "x86_64")
    assert "applied in vfs_iocb_iter_read" in completed_run.result.change.notes[0]
    # Where the note wraps depends on the length of `patch`.
    assert "applied in vfs_iocb_iter_read" in " ".join(completed_run.stdout.split())


def test_queue_names_every_rejected_and_applied_patch(tree, select_sources):
    mini.commit_changes(tree, dict.fromkeys(("a.c", "b.c", "c.c", "d.c", "e.c"), BODY))
    patches = [commit_patch(tree, {f"{name}.c": FIXED_BODY}, name) for name in "abcde"]
    current_files = {
        "a.c": "\n\n" + BODY.replace("five", "cinq"),
        "c.c": BODY,
        "d.c": BODY.replace("\tthree", "\tinserted();\n\tthree"),
        "e.c": None,
    }
    mini.commit_changes(tree, current_files)
    with pytest.raises(InputError) as exception_info:
        select_sources(*patches)
    first, second, fourth, fifth, summary = str(exception_info.value).splitlines()
    assert re.search(r"a\.patch .* does not apply: a\.c, hunk 1", first)
    assert first.endswith(r"line 8 is '\tcinq();', and the patch expects '\tfive();'")
    assert re.search(r"b\.patch .* is already applied", second)
    assert fourth.endswith(r"line 4 is '\tinserted();', and the patch expects '\tthree();'")
    assert "e.c: No such file" in fifth
    assert summary == "Of 5 patches: 3 rejected, 1 already applied."


def test_applied_patch_is_recognised_under_a_later_one(tree, select_sources):
    mini.commit_changes(tree, {PATH: BODY})
    patches = [commit_patch(tree, {PATH: BODY.replace("four", name)}, name) for name in "ab"]
    with pytest.raises(InputError, match="0 rejected, 2 already applied"):
        select_sources(*patches)


def test_same_change_in_another_function_is_not_already_applied(tree, select_sources):
    mini.commit_changes(tree, {PATH: READ + BODY})
    patch = commit_patch(tree, {PATH: READ + FIXED_BODY})
    mini.commit_changes(tree, {PATH: READ + BODY.replace("five", "cinq") + IOCB_READ + FIXED_BODY})
    with pytest.raises(InputError, match=r"does not apply: .*cinq"):
        select_sources(patch)


def test_stale_unnumbered_patch_is_named(tree, select_sources, tmp_path):
    mini.commit_changes(tree, {PATH: BODY}, "new")
    mini.run_git(tree, "format-patch", "-1", "-o", tmp_path / "out")
    mini.run_git(tree, "commit", "--amend", "-m", "old")
    mini.run_git(tree, "format-patch", "-1", "-o", tmp_path / "out")
    with pytest.raises(InputError, match=r"(?s)0001-old.patch.*0001-new.patch has the same number"):
        select_sources(tmp_path / "out", base="HEAD~")


@pytest.mark.parametrize("options", ["-R", "-p1 -R", "-R -p 1"])
def test_quilt_reverses_a_patch(tree, source_store, select_sources, tmp_path, options):
    mini.commit_changes(tree, {PATH: BODY})
    commit_patch(tree, {PATH: FIXED_BODY, "new.c": "int new;\n"})
    (tmp_path / "series").write_text(f"fix.patch {options}\n")
    patched = select_sources(tmp_path / "series").sources.patched
    assert source_store.read_text(patched, PATH) == BODY
    assert source_store.get_file(patched, "new.c") is None
    with pytest.raises(InputError, match="already applied"):
        select_sources(tmp_path / "series", base="HEAD~")


@pytest.mark.parametrize("cover_options", [[], ["--cover-letter"]])
def test_missing_prerequisite_is_named(tree, select_sources, tmp_path, cover_options):
    prerequisite = commit_patch(tree, {PATH: BODY}, "prerequisite")
    mini.commit_changes(tree, {"new.c": "int new;\n"})
    directory = tmp_path / "out"
    mini.run_git(tree, "format-patch", "-1", "--base=HEAD~2", "-o", directory, *cover_options)
    patch_id = re.search(r"prerequisite-patch-id: (\w+)", min(directory.iterdir()).read_text())[1]
    (note,) = select_sources(directory).change.notes
    assert patch_id in note
    assert select_sources(directory, prereqs=[prerequisite]).change.notes == ()
    assert select_sources(directory, base="HEAD~").change.notes == ()


def test_rejection_names_the_missing_prerequisite(tree, select_sources):
    mini.commit_changes(tree, {PATH: BODY})
    patch = commit_patch(tree, {PATH: FIXED_BODY}, "fix", "--base=HEAD~2")
    with pytest.raises(InputError, match="does not apply") as exception_info:
        select_sources(patch)
    assert "prerequisite-patch-id" in exception_info.value.hint
