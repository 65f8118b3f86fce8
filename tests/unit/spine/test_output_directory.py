"""An output directory never shows an earlier verdict, and never loses a user file."""

import subprocess

import pytest

from kxlab import output
from kxlab.cluster.log_receiver import LogReceiver
from kxlab.errors import InputError
from kxlab.model.result import load_result, save_result
from kxlab.model.spec import TargetSpec
from kxlab.report import html, junit, markdown
from support import mini, results

TARGET_ID = "x86_64-gcc-mini"
NEUTRAL = {"kernel/core.c": mini.CORE_SOURCE.replace("+= SLICE", "+= SLICE + 1")}
REPORT_RENDERERS = {
    "md": markdown.render_report,
    "html": html.render_report,
    "xml": junit.render_report,
}


@pytest.fixture
def run_kxlab(tree, tmp_path):
    mini.edit_files(tree, NEUTRAL)

    def run_with_options(*options, command="run"):
        source_options = "--tree", tree, "--base", "HEAD"
        return mini.run_kxlab(tmp_path, command, *source_options, "--out", "out", *options)

    return run_with_options


def write_earlier_pass(directory):
    """A result with its reports and no manifest, as `kxlab merge` 0.1.0 wrote them."""
    result = results.create_passing_result()
    save_result(result, directory)
    for suffix, render in REPORT_RENDERERS.items():
        (directory / f"report.{suffix}").write_text(render(result))


def list_visible_names(directory):
    return sorted(path.name for path in directory.iterdir() if not path.name.startswith("."))


@pytest.mark.parametrize(
    "arguments",
    [
        ["run"],
        ["run", "--bisect"],
        ["run", "--quick", "--each-patch"],
        ["run", "--tree", "absent", "--base", "HEAD"],
        ["blame"],
        ["bench", "switch", "--boots", "12"],
        ["bench", "switch", "--timed", "--boots", "1"],
        ["bench", "--import", "absent"],
        ["merge", "first", "second"],
        ["gate", "verdict", "."],
    ],
    ids=" ".join,
)
def test_a_rejected_command_leaves_no_earlier_verdict(tmp_path, arguments):
    write_earlier_pass(tmp_path / "results/out")
    for name in ("first", "second"):
        save_result(results.create_passing_result(), tmp_path / "shards" / name)
    options = "--out", tmp_path / "results/out"
    completed = mini.run_kxlab(tmp_path, *arguments, *options, cwd=tmp_path / "shards")
    assert completed.returncode in (2, 128)
    assert list_visible_names(tmp_path / "results/out") == []


def test_a_rejected_gate_run_leaves_no_earlier_verdict_in_its_shard(tmp_path):
    write_earlier_pass(tmp_path / "out/arm64")
    write_earlier_pass(tmp_path / "out/s390x")
    completed = mini.run_kxlab(tmp_path, "gate", "run", "--shard", "aarch64", "--out", "out")
    assert completed.returncode == 2
    assert list_visible_names(tmp_path / "out/arm64") == []
    assert load_result(tmp_path / "out/s390x").verdict == "pass"


def test_a_report_of_any_name_is_removed_with_its_result(run_kxlab, tmp_path):
    assert run_kxlab().returncode == 0
    mini.run_kxlab(tmp_path, "report", "--format", "text", "-o", "out/cover.txt")
    mini.edit_files(tmp_path / "out", {"report.md": "# My notes\n"})
    assert run_kxlab("--arch", "vax").returncode == 2
    assert list_visible_names(tmp_path / "out") == ["report.md", TARGET_ID]


@pytest.mark.parametrize("options", [[], ["--out", "other"], ["--out", "linux/README"]])
def test_report_does_not_show_the_run_before_a_rejected_one(run_kxlab, tmp_path, options):
    assert run_kxlab().returncode == 0
    assert mini.run_kxlab(tmp_path, "run", "--arch", "vax", *options).returncode == 2
    completed = mini.run_kxlab(tmp_path, "report")
    assert (completed.returncode, completed.stdout) == (2, "")
    assert "latest run" in completed.stderr


@pytest.mark.parametrize(
    ("path", "options"),
    [
        (f"{TARGET_ID}/notes.txt", []),
        (f"{TARGET_ID}/base.config", []),
        (TARGET_ID, []),
        (f"{TARGET_ID}-patch1/notes.txt", ["--each-patch"]),
        ("result.json", []),
        ("report.html", []),
        (output.MANIFEST_NAME, []),
    ],
)
def test_a_user_file_is_rejected_before_any_build(run_kxlab, tmp_path, path, options):
    mini.edit_files(tmp_path / "out", {path: '{"verdict": "mine"}'})
    before = mini.snapshot_directory(tmp_path / "out")
    completed = run_kxlab(*options)
    assert (completed.returncode, f"out/{path}: kxlab did not write it" in completed.stderr) == (
        2,
        True,
    )
    assert mini.snapshot_directory(tmp_path / "out") == before
    assert not (tmp_path / "cache/v1/builds").exists()


@pytest.mark.parametrize("name", ["notes.txt", "base.config"])
def test_a_file_added_or_edited_in_a_log_directory_is_preserved(run_kxlab, tmp_path, name):
    assert run_kxlab().returncode == 0
    mini.edit_files(tmp_path / "out" / TARGET_ID, {name: "mine"})
    assert run_kxlab().returncode == 2
    assert (tmp_path / "out" / TARGET_ID / name).read_text() == "mine"
    assert not (tmp_path / "out/result.json").exists()


@pytest.mark.parametrize("name", [TARGET_ID, "result.json"])
def test_a_symbolic_link_is_neither_followed_nor_replaced(run_kxlab, tmp_path, name):
    (tmp_path / "mine").mkdir()
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).symlink_to(tmp_path / "mine")
    assert run_kxlab().returncode == 2
    assert (tmp_path / "out" / name).is_symlink()
    assert not list((tmp_path / "mine").iterdir())


@pytest.mark.parametrize("deleted_name", [".gitignore", "result.json"])
def test_a_directory_without_a_manifest_stays_usable(run_kxlab, tmp_path, deleted_name):
    assert run_kxlab().returncode == 0
    user_files = {"notes.txt": "mine", f"{TARGET_ID}.old/base.config": "mine"}
    mini.edit_files(tmp_path / "out", {output.MANIFEST_NAME: None, deleted_name: None} | user_files)
    assert run_kxlab("--arch", "vax").returncode == 2
    assert run_kxlab().returncode == 0
    assert all((tmp_path / "out" / path).read_text() == "mine" for path in user_files)


@pytest.mark.parametrize("path", ["report.md", "report.xml", "result.json", "logs/build.log"])
def test_merge_overwrites_no_user_file(tmp_path, path):
    save_result(
        results.create_passing_result(),
        mini.edit_files(tmp_path / "shard", {"logs/build.log": "built"}),
    )
    before = mini.snapshot_directory(mini.edit_files(tmp_path / "out", {path: "mine"}))
    assert mini.run_kxlab(tmp_path, "merge", "shard", "--out", "out").returncode == 2
    assert mini.snapshot_directory(tmp_path / "out") == before


def test_merge_keeps_the_users_gitignore_and_can_be_repeated(run_kxlab, tmp_path):
    assert run_kxlab().returncode == 0
    mini.edit_files(tmp_path / "merged", {".gitignore": "mine"})
    for _ in range(2):
        assert mini.run_kxlab(tmp_path, "merge", "out", "--out", "merged").returncode == 0
    assert (tmp_path / "merged/.gitignore").read_text() == "mine"


def test_worker_logs_overwrite_no_user_file(tmp_path):
    spec = TargetSpec("x86_64", name="mini")
    mini.edit_files(tmp_path / "out", {f"{TARGET_ID}/notes.txt": "mine"})
    receiver = LogReceiver(spec, [spec.id], tmp_path / "staging")
    receiver.append_chunk(f"{TARGET_ID}/base-build.log", b"built")
    with pytest.raises(InputError, match=r"notes\.txt"):
        receiver.commit_logs(tmp_path / "out")
    assert (tmp_path / "out" / TARGET_ID / "notes.txt").read_text() == "mine"


def test_export_rejects_a_dangling_link(run_kxlab, tmp_path):
    (tmp_path / "bundle").symlink_to("absent")
    completed = run_kxlab("switch", "--export", "bundle", command="bench")
    assert (completed.returncode, "bundle already exists" in completed.stderr) == (2, True)


@pytest.mark.parametrize("size_kib", [4, 16])
def test_a_full_output_disk_is_one_clear_error(run_kxlab, tree, tmp_path, size_kib):
    """The first run fills the cache, from which the second copies its logs."""
    assert run_kxlab().returncode == 0
    command = mini.build_command("run", "--tree", tree, "--base", "HEAD", "--out", "small/out")
    script = f"""mkdir small && mount -t tmpfs -o size={size_kib}k none small || exit
        "$@"; echo "full $?"; ls small/out
        mount --options-mode ignore -o remount,size=8m small && "$@" >/dev/null; echo "then $?" """
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *command]
    completed = subprocess.run(
        command, env=mini.build_environment(tmp_path), capture_output=True, text=True
    )
    assert completed.stdout.startswith("full 3\n"), completed
    assert completed.stdout.endswith("then 0\n"), completed
    assert "result.json" not in completed.stdout
    [error] = [line for line in completed.stderr.splitlines() if line.startswith("kxlab: ")]
    assert error.startswith(f"kxlab: cannot write to {tmp_path}/small/out")
    assert error.endswith(": No space left on device")
