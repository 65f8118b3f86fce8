"""Every way to select the base and patched sources. None may modify the user's tree."""

import io
import os
import subprocess
import tarfile

import pytest

from kxlab.errors import InputError
from kxlab.pipeline.planner import select_sources
from kxlab.pipeline.request import Request
from kxlab.source import tarball_import
from kxlab.source.store import EXECUTABLE, LINK, File
from support import mini

FIRST_EDIT = {"kernel/core.c": mini.CORE_SOURCE + "int one;\n"}
SECOND_EDIT = {"kernel/core.c": mini.CORE_SOURCE + "int one;\nint two;\n"}


@pytest.fixture
def select_sides(host):
    def select_unmodified(source_root, **options):
        options = {
            name: tuple(map(str, value)) if type(value) is list else str(value)
            for name, value in options.items()
        }
        before = mini.snapshot_directory(source_root)
        try:
            return select_sources(Request(tree=str(source_root), **options), host)[0]
        finally:
            assert mini.snapshot_directory(source_root) == before

    return select_unmodified


@pytest.fixture
def read_changed_files(host):
    """Return a function that reads each changed file from the patched source directory."""

    def read_patched_files(selection):
        base, patched = selection.sources.base, selection.sources.patched
        files = {
            path: host.source_store.get_view(patched) / path
            for path in host.source_store.get_changed_paths(base, patched)
        }
        assert {hunk.path for hunk in selection.change.hunks} == set(files)
        return {path: file.read_text() if file.is_file() else None for path, file in files.items()}

    return read_patched_files


def test_two_revisions_exclude_the_work_tree(tree, select_sides, read_changed_files):
    mini.commit_changes(tree, FIRST_EDIT, "Add one")
    mini.commit_changes(tree, SECOND_EDIT, "Add two")
    mini.edit_files(tree, {"kernel/main.c": "unfinished"})
    selection = select_sides(tree, base="HEAD~2", head="HEAD~1")
    assert read_changed_files(selection) == FIRST_EDIT
    assert (selection.change.patches, selection.change.kernel) == (("Add one",), "6.12.0-mini")


def test_the_default_base_is_the_merge_base_with_the_upstream(
    tree, select_sides, read_changed_files
):
    mini.run_git(tree, "switch", "-qc", "topic", "--track", "main")
    mini.commit_changes(tree, FIRST_EDIT, "Add one")
    mini.run_git(tree, "switch", "-q", "main")
    mini.commit_changes(tree, {"kernel/theirs.c": "int theirs;\n"})
    mini.run_git(tree, "switch", "-q", "topic")
    edits = {"kernel/staged.c": "int staged;\n", "drivers/extra.c": None}
    mini.run_git(mini.edit_files(tree, edits), "add", "kernel/staged.c")
    new = {"kernel/é.c": "int new;\n", "kernel/Makefile": "obj-y += é.o\n"}
    mini.edit_files(tree, new | {"kernel/core.o": "ignored"})
    os.utime(tree / "README", (1, 1))  # `git status` would now rewrite the index
    selection = select_sides(tree)
    assert read_changed_files(selection) == FIRST_EDIT | edits | new
    assert selection.change.patches == ("Add one", "uncommitted changes")


def test_a_branch_that_tracks_its_own_pushed_copy_does_not_pass_untested(tree, select_sides):
    mini.commit_changes(tree, FIRST_EDIT)
    mini.run_git(tree, "switch", "-qc", "topic", "--track", "main")
    with pytest.raises(InputError, match="no change to test"):
        select_sides(tree)


def test_a_branch_without_an_upstream_requires_a_base(tree, select_sides):
    with pytest.raises(InputError, match="no upstream") as caught:
        select_sides(tree)
    assert "--base" in caught.value.hint


@pytest.mark.parametrize("strategy", ["commit", "tip-commit", "branch-description"])
def test_the_base_recorded_by_b4_is_used(tree, select_sides, read_changed_files, strategy):
    tracking = '{"series": {"revision": 1, "base-branch": "main"}}'
    cover = f"A series\n\n--- b4-submit-tracking ---\n{tracking}"
    mini.run_git(tree, "switch", "-qc", "b4/topic")
    if strategy == "commit":
        mini.commit_changes(tree, subject=cover)
    mini.commit_changes(tree, FIRST_EDIT)
    if strategy == "tip-commit":
        mini.commit_changes(tree, subject=cover)
    if strategy == "branch-description":
        mini.run_git(tree, "config", "branch.b4/topic.b4-tracking", tracking)
    assert read_changed_files(select_sides(tree)) == FIRST_EDIT


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
def test_an_edit_hidden_by_an_index_flag_is_included(tree, select_sides, read_changed_files, flag):
    mini.run_git(tree, "update-index", flag, "kernel/core.c")
    assert (
        read_changed_files(select_sides(mini.edit_files(tree, FIRST_EDIT), base="HEAD"))
        == FIRST_EDIT
    )


def test_files_outside_a_sparse_checkout_are_not_deleted(tree, select_sides, read_changed_files):
    mini.run_git(tree, "sparse-checkout", "set", "kernel", "arch")
    assert not (tree / "drivers").exists()
    assert (
        read_changed_files(select_sides(mini.edit_files(tree, FIRST_EDIT), base="HEAD"))
        == FIRST_EDIT
    )


def test_a_linked_work_tree_is_supported(tree, select_sides, read_changed_files, tmp_path):
    mini.run_git(tree, "worktree", "add", "-q", tmp_path / "linked")
    before = mini.snapshot_directory(tree)
    assert (
        read_changed_files(
            select_sides(mini.edit_files(tmp_path / "linked", FIRST_EDIT), base="main")
        )
        == FIRST_EDIT
    )
    assert mini.snapshot_directory(tree) == before


def test_identical_directory_tarball_and_commit_have_the_same_source_id(
    tree, select_sides, tmp_path
):
    directory = mini.write_tree(tmp_path / "plain")
    subprocess.run(["tar", "-czf", "linux.tar.gz", "plain"], check=True)
    patches = [mini.write_patch(tmp_path / "one.patch", FIRST_EDIT)]
    source_roots = tree, directory, tmp_path / "linux.tar.gz"
    changes = [select_sides(source_root, patches=patches).change for source_root in source_roots]
    assert len({(change.base_id, change.patched_id) for change in changes}) == 1


def test_an_edit_with_unchanged_size_and_mtime_is_detected(
    select_sides, read_changed_files, tmp_path
):
    old, new = mini.write_tree(tmp_path / "old"), mini.write_tree(tmp_path / "new", FIRST_EDIT)
    assert read_changed_files(select_sides(new, base=old)) == FIRST_EDIT
    same_size_edit, info = (
        {"kernel/core.c": mini.CORE_SOURCE + "int eno;\n"},
        (new / "kernel/core.c").stat(),
    )
    os.utime(
        mini.edit_files(new, same_size_edit) / "kernel/core.c",
        ns=(info.st_atime_ns, info.st_mtime_ns),
    )
    assert read_changed_files(select_sides(new, base=old)) == same_size_edit


@pytest.mark.parametrize("create_tree", [mini.write_tree, mini.create_repository])
@pytest.mark.parametrize("output", ["", "build"])
def test_build_output_in_the_tree_is_not_part_of_the_change(
    create_tree, output, select_sides, read_changed_files, tmp_path
):
    source_root = create_tree(tmp_path / "built")
    (source_root / output).mkdir(exist_ok=True)
    for make_target in ("defconfig", "bzImage"):
        command = [
            "make",
            "-s",
            f"O={source_root / output}",
            "CROSS_COMPILE=x86_64-linux-gnu-",
            make_target,
        ]
        subprocess.run(command, cwd=source_root, env={"PATH": os.environ["PATH"]}, check=True)
    assert (source_root / output / "vmlinux").exists()
    base = "HEAD" if (source_root / ".git").exists() else mini.write_tree(tmp_path / "clean")
    assert (
        read_changed_files(select_sides(mini.edit_files(source_root, FIRST_EDIT), base=base))
        == FIRST_EDIT
    )


@pytest.mark.parametrize("create_tree", [mini.write_tree, mini.create_repository])
def test_a_cache_and_results_inside_the_tree_are_not_part_of_it(
    create_tree, run_pipeline, tmp_path, monkeypatch
):
    source_root = create_tree(tmp_path / "top")
    monkeypatch.setenv("KXLAB_CACHE", str(source_root / "cache"))
    base = "HEAD" if (source_root / ".git").exists() else str(mini.write_tree(tmp_path / "clean"))
    for _ in range(2):
        result = run_pipeline(
            source_root, {"README": "New.\n"}, base=base, out=str(source_root / "results")
        )
        assert [hunk.path for hunk in result.change.hunks] == ["README"]


def test_a_series_applies_to_its_base_commit_or_to_head(
    tree, select_sides, read_changed_files, tmp_path
):
    start_commit = mini.run_git(tree, "rev-parse", "HEAD")
    bare_patch = mini.write_patch(tmp_path / "bare.patch", {"README": "New.\n"})
    head = mini.commit_changes(tree, FIRST_EDIT)
    mini.run_git(
        tree,
        "format-patch",
        "-q",
        f"--base={start_commit}",
        "-o",
        tmp_path / "series",
        start_commit,
    )
    selection = select_sides(tree, patches=[tmp_path / "series"])
    assert (selection.change.base_commit, read_changed_files(selection)) == (
        start_commit,
        FIRST_EDIT,
    )
    assert (
        select_sides(mini.edit_files(tree, SECOND_EDIT), patches=[bare_patch]).change.base_commit
        == head
    )
    other_tree = mini.create_repository(tmp_path / "other", {"README": "Another history.\n"})
    with pytest.raises(InputError, match=f"base-commit {start_commit[:12]}"):
        select_sides(other_tree, patches=[tmp_path / "series"])


def test_a_prerequisite_applies_to_both_sides(
    tree, select_sides, read_changed_files, host, tmp_path
):
    first, second = (
        mini.write_patch(tmp_path / "1", FIRST_EDIT),
        mini.write_patch(tmp_path / "2", SECOND_EDIT, before=FIRST_EDIT),
    )
    selection = select_sides(tree, patches=[second], prereqs=[first])
    assert (
        host.source_store.read_text(selection.sources.base, "kernel/core.c")
        == FIRST_EDIT["kernel/core.c"]
    )
    assert read_changed_files(selection) == SECOND_EDIT
    edit = {"README": "New.\n"}
    assert (
        read_changed_files(select_sides(mini.edit_files(tree, edit), base="HEAD", prereqs=[first]))
        == edit
    )


def test_an_apply_error_names_the_patch_file_and_hunk(tree, tmp_path):
    patch = mini.write_patch(tmp_path / "two.patch", SECOND_EDIT, before=FIRST_EDIT)
    run = mini.run_change(tmp_path, "--tree", tree, "--patch", patch)
    assert (run.status, run.result) == (2, None)
    assert "two.patch does not apply: kernel/core.c, hunk 1 (@@ " in run.stderr


def test_an_already_applied_patch_is_rejected(tree, select_sides, tmp_path):
    mini.commit_changes(tree, FIRST_EDIT)
    with pytest.raises(InputError, match="already applied"):
        select_sides(tree, patches=[mini.write_patch(tmp_path / "one.patch", FIRST_EDIT)])


def test_renames_copies_modes_links_and_binary_files(tree, select_sides, host, tmp_path):
    mini.run_git(tree, "mv", "kernel/core.c", "kernel/sched.c")
    (tree / "scripts/kconfig.sh").chmod(0o755)
    (tree / "kernel/alias.c").symlink_to("main.c")
    mini.edit_files(tree, {"drivers/extra.c": None})
    blob = bytes(range(256))
    new = {
        "blob.bin": blob,
        "empty": "",
        "kernel/copy.c": mini.MAIN_SOURCE,
        "drivers/extra.c/x": "x\r\n",
    }
    mini.commit_changes(tree, new)
    mini.run_git(tree, "format-patch", "-q", "-1", "-C", "-C", "-o", tmp_path / "series")
    selection = select_sides(tree, base="HEAD^", patches=[tmp_path / "series"])
    assert selection.change.patched_id == select_sides(tree, base="HEAD^").change.patched_id
    assert not any(hunk.exempt for hunk in selection.change.hunks)
    patched = selection.sources.patched
    assert host.source_store.get_file(patched, "scripts/kconfig.sh").mode == EXECUTABLE
    assert host.source_store.get_file(patched, "kernel/alias.c") == File(LINK, b"main.c")
    view = host.source_store.get_view(patched)
    assert (view / "blob.bin").read_bytes() == blob
    assert not (view / "kernel/core.c").exists()


@pytest.mark.parametrize(
    ("path", "old", "new", "exempt"),
    [
        ("kernel/core.c", "every switch", "each switch\n * of tasks", True),
        ("kernel/core.c", "\treturn", "        return", True),
        ("kernel/core.c", "switch. */\nint switches;", "switch.\nint switches; */", False),
        ("kernel/core.c", "+= SLICE", "-= SLICE", False),
        ("Documentation/sched.rst", "The", "A", True),
        ("Kconfig", "Say N.", "Say Y.", True),
        ("Kconfig", "depends on EXTRA", "depends on SMP", False),
        ("kernel/Makefile", "obj-y", "# The core.\nobj-y", True),
        ("kernel/Makefile", "obj-y", "# obj-y", False),
        ("arch/x86/configs/acme_defconfig", "CONFIG_SMP=y", "# CONFIG_SMP is not set", False),
    ],
)
def test_only_what_no_build_reads_is_exempt(tree, select_sides, path, old, new, exempt):
    mini.edit_files(tree, {path: (tree / path).read_text().replace(old, new)})
    assert [hunk.exempt for hunk in select_sides(tree, base="HEAD").change.hunks] == [exempt]


def test_a_comment_delimiter_inside_a_string_is_code(tree, select_sides):
    mini.commit_changes(tree, {"kernel/text.c": 'char *text = "/* one */";\n'})
    mini.edit_files(tree, {"kernel/text.c": 'char *text = "/* two */";\n'})
    assert [hunk.exempt for hunk in select_sides(tree, base="HEAD").change.hunks] == [False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base": "nowhere"}, "has no commit 'nowhere'"),
        ({"base": "--all"}, "has no commit"),
        ({"head": "HEAD", "patches": ["x"]}, "both name the patched side"),
    ],
)
def test_invalid_revisions_are_rejected(tree, select_sides, options, message):
    with pytest.raises(InputError, match=message):
        select_sides(tree, **options)


def test_a_repository_that_is_not_a_kernel_tree_is_rejected(tmp_path, select_sides):
    mini.run_git(tmp_path, "init", "-q", "empty")
    mini.commit_changes(tmp_path / "empty")
    with pytest.raises(InputError, match="not a kernel tree"):
        select_sides(tmp_path / "empty", base="HEAD")


def test_a_tracked_name_that_is_not_utf8_is_rejected(tree, select_sides):
    mini.run_git(mini.edit_files(tree, {os.fsdecode(b"caf\xe9.c"): "x"}), "add", "-A")
    with pytest.raises(InputError, match="not UTF-8"):
        select_sides(tree, base="HEAD")


def create_tarball(tmp_path, *members):
    with tarfile.open(tmp_path / "linux.tar", "w") as archive:
        archive.add(mini.write_tree(tmp_path / "plain"), "linux")
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
            else:
                info.type, info.linkname = tarfile.SYMTYPE, str(content)
                archive.addfile(info)
    return tmp_path / "linux.tar"


def test_an_oversized_or_truncated_tarball_is_rejected(tmp_path, select_sides, monkeypatch):
    file = create_tarball(tmp_path, ("linux/zeros", bytes(2**20)))
    monkeypatch.setattr(tarball_import, "MAX_UNPACKED_BYTES", 2**20)
    with pytest.raises(InputError, match="unpacks to more than"):
        select_sides(file)
    os.truncate(file, file.stat().st_size // 2)
    monkeypatch.setattr(tarball_import, "MAX_UNPACKED_BYTES", 2**30)
    with pytest.raises(InputError, match="cannot unpack"):
        select_sides(file)


@pytest.fixture
def outside_directory(tmp_path):
    """Yield a directory outside the tree, and assert that no canary file was written."""
    (tmp_path / "outside").mkdir()
    yield tmp_path / "outside"
    assert not list(tmp_path.rglob("canary"))


def test_a_tarball_cannot_write_outside_its_directory(tmp_path, select_sides, outside_directory):
    for members in (
        [("../canary", b"x")],
        [("linux/up", outside_directory), ("linux/up/canary", b"x")],
    ):
        with pytest.raises(InputError, match="cannot unpack"):
            select_sides(create_tarball(tmp_path, *members))


@pytest.mark.parametrize("path", ["../canary", ".git/canary", "up/canary", "up/deeper/canary"])
def test_a_patch_cannot_write_outside_its_tree(
    tree, tmp_path, select_sides, outside_directory, path
):
    (tree / "up").symlink_to(outside_directory)
    mini.commit_changes(tree)
    with pytest.raises(InputError, match=r"outside the source tree|is a symbolic link"):
        select_sides(tree, patches=[mini.write_patch(tmp_path / "out.patch", {path: "x\n"})])


def test_a_commit_cannot_write_through_its_own_link(tree, select_sides, outside_directory):
    def run_git_with_input(*command, text):
        return subprocess.check_output(["git", *command], cwd=tree, input=text, text=True).strip()

    blob = run_git_with_input("hash-object", "-w", "--stdin", text=str(outside_directory))
    inner = run_git_with_input("mktree", text=f"100644 blob {blob}\tcanary\n")
    middle = run_git_with_input("mktree", text=f"040000 tree {inner}\tdeeper\n")
    root_tree = run_git_with_input(
        "mktree", text=f"120000 blob {blob}\tup\n040000 tree {middle}\tup\n"
    )
    commit = mini.run_git(tree, "commit-tree", "-m", "Twice", "-p", "HEAD", root_tree)
    with pytest.raises(InputError, match="is a symbolic link"):
        select_sides(tree, base=commit, head=commit)


def test_base_alone_does_not_read_the_work_tree(tree, host):
    mini.edit_files(tree, {"kernel/Makefile": "obj-y += huge.o\n"})
    with (tree / "kernel/huge.c").open("wb") as file:
        file.truncate(2**27)
    with pytest.raises(InputError, match="is larger than"):
        select_sources(Request(tree=str(tree), base="HEAD"), host)
    selection, _ = select_sources(Request(tree=str(tree), base="HEAD", base_only=True), host)
    assert selection.sources.patched == selection.sources.base
