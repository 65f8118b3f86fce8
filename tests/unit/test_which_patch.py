"""--each-patch, kxlab blame and --bisect, on the miniature kernel."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kxlab.evaluation.shard_merge import merge_shards
from kxlab.model.result import load_result
from kxlab.workflows.bisection import bisect_indices
from support import mini

CORE_PATH, MAIN_PATH, S390_PATH = "kernel/core.c", "kernel/main.c", "arch/s390/switch.c"
ERROR, OTHER_ERROR = "#error broken\n", "#error differently\n"
WARNING = "static int idle;\n"


def append_to_core(*snippets):
    return {CORE_PATH: mini.CORE_SOURCE + "".join(snippets)}


def append_to_main(*snippets):
    return {MAIN_PATH: mini.MAIN_SOURCE + "".join(snippets)}


def create_series(directory, *changes, base_files=None):
    """Commit each of `changes` as "Step N". Return the command-line options and the commit IDs."""
    tree = mini.create_repository(directory / "linux", base_files)
    base = mini.run_git(tree, "rev-parse", "HEAD")
    commits = [
        mini.commit_changes(tree, change, f"Step {patch_number}")
        for patch_number, change in enumerate(changes, 1)
    ]
    return ["--tree", tree, "--base", base], commits


def export_patches(directory, options):
    mini.run_git(directory / "linux", "format-patch", "-o", directory / "mail", options[3])
    return [*options, "--patch", directory / "mail"]


def get_size_deltas(target):
    return [step.bytes and step.bytes.patched - step.bytes.base for step in target.steps]


def test_each_patch_has_its_own_size(tmp_path):
    options, _ = create_series(
        tmp_path,
        append_to_core(mini.define_array("a", 64)),
        {"README": "News.\n"},
        append_to_main(mini.define_array("b", 128)),
    )
    mini.edit_files(tmp_path / "linux", append_to_core())
    completed_run = mini.run_change(tmp_path, *options, "--each-patch")
    target = completed_run.get_target("x86_64")
    assert completed_run.status == 0
    assert get_size_deltas(target) == [64, None, 128, -64]
    assert [step.baseline_patch_number for step in target.steps] == [0, 1, 2, 3]
    assert target.steps[1].unaffected
    assert target.steps[3].subject == "uncommitted changes"
    assert "+128" in completed_run.stdout.partition("Each patch")[2]


@pytest.mark.parametrize("input_format", ["commits", "patches"])
def test_a_build_error_fixed_later_fails_only_the_patch_that_introduced_it(tmp_path, input_format):
    small_array = mini.define_array("a", 64)
    options, _ = create_series(
        tmp_path,
        append_to_core(small_array),
        append_to_core(small_array, ERROR),
        append_to_main(mini.define_array("b", 32)),
        append_to_core(small_array),
    )
    options = export_patches(tmp_path, options) if input_format == "patches" else options
    assert mini.run_change(tmp_path, *options).status == 0
    completed_run = mini.run_change(tmp_path, *options, "--each-patch")
    target = completed_run.get_target("x86_64")
    assert (completed_run.status, completed_run.finding_kinds, target.missing_result_messages) == (
        1,
        {"x86_64": {"build"}},
        (),
    )
    assert all(
        finding.message.startswith("patch 2 (") and "Step 2" in finding.message
        for finding in target.findings
    )
    assert (
        "#error broken"
        in (completed_run.output_directory / target.findings[0].log.path).read_text()
    )
    assert [step.broken_by for step in target.steps] == [0, 0, 2, 0]
    assert (target.steps[3].baseline_patch_number, get_size_deltas(target)[3]) == (1, 32)


def test_a_second_fault_after_a_fix_is_also_reported(tmp_path):
    options, _ = create_series(
        tmp_path,
        append_to_core(ERROR),
        append_to_core(),
        append_to_core(WARNING),
        append_to_main(mini.define_array("b", 32)),
    )
    target = mini.run_change(tmp_path, *options, "--each-patch").get_target("x86_64")
    actual_findings = {(finding.message[:7], finding.kind) for finding in target.findings}
    assert actual_findings == {("patch 1", "build"), ("patch 3", "warning")}


def test_restoring_the_base_size_is_not_a_finding(tmp_path):
    large_array = mini.define_array("large", 4096)
    options, _ = create_series(
        tmp_path,
        append_to_core(),
        append_to_core(large_array, mini.define_array("a", 32)),
        base_files=append_to_core(large_array),
    )
    completed_run = mini.run_change(tmp_path, *options, "--each-patch")
    assert (completed_run.status, get_size_deltas(completed_run.get_target("x86_64"))) == (
        0,
        [-4096, 4128],
    )


def test_a_host_error_in_one_patch_leaves_the_run_unjudged(tmp_path):
    disk_full_error = "$(error No space left on device)\n"
    rules = mini.get_files()["kernel/Makefile"]
    options, _ = create_series(
        tmp_path,
        {"kernel/Makefile": rules + disk_full_error},
        {"kernel/Makefile": rules, **append_to_core("int a;\n")},
    )
    completed_run = mini.run_change(tmp_path, *options, "--each-patch")
    assert (completed_run.status, completed_run.finding_kinds) == (3, {})
    assert completed_run.get_target("x86_64").missing_result_messages[0].startswith("patch 1: ")


def test_patch_results_are_preserved_by_a_shard_merge(tmp_path):
    code = mini.get_files()[S390_PATH]
    options, _ = create_series(
        tmp_path,
        append_to_core("int a;\n"),
        {S390_PATH: code + mini.define_array("large", 4096)},
        {S390_PATH: code},
        base_files={"kxlab.toml": mini.format_settings("x86_64", "s390x")},
    )

    def run_merge():
        completed = mini.run_kxlab(tmp_path, "merge", "x86_64", "s390x", "--out", "all")
        return completed.returncode, load_result(tmp_path / "all")

    for arch in ("x86_64", "s390x"):
        mini.run_kxlab(tmp_path, "run", *options, "--each-patch", "--shard", arch, "--out", arch)
    status, result = run_merge()
    assert status == 1
    assert [[finding.message[:7] for finding in target.findings] for target in result.targets] == [
        [],
        ["patch 2"],
    ]
    result = merge_shards({"all": result}, accept_growth="a test")
    assert (result.verdict, len(result.targets[1].accepted)) == ("pass", 1)
    mini.run_kxlab(tmp_path, "run", *options, "--shard", "s390x", "--out", "s390x")
    status, result = run_merge()
    assert (status, result.missing_result_messages) == (
        3,
        ("s390x-gcc-mini was run without --each-patch",),
    )


def test_steps_start_at_the_merge_base_if_base_is_not_an_ancestor(tmp_path):
    options, [first] = create_series(tmp_path, append_to_core("int a;\n"))
    mini.run_git(tmp_path / "linux", "checkout", "-q", options[3])
    mini.commit_changes(tmp_path / "linux", append_to_main("int b;\n"))
    completed_run = mini.run_change(tmp_path, *options[:2], "--base", first, "--each-patch")
    assert (completed_run.status, len(completed_run.result.targets[0].steps)) == (0, 1)


@pytest.mark.parametrize("fault", [ERROR, WARNING, mini.define_array("large", 4096)])
def test_blame_names_the_commit_though_later_ones_move_its_lines(tmp_path, fault):
    shifted_change = {CORE_PATH: "\n\n" + mini.CORE_SOURCE + fault}
    options, commits = create_series(
        tmp_path,
        append_to_main("int a;\n"),
        append_to_core(fault),
        shifted_change,
        append_to_main("int b;\n"),
    )
    completed = mini.run_kxlab(tmp_path, "blame", *options)
    assert completed.returncode == 1
    assert completed.stdout.endswith(f'Introduced by commit {commits[1][:12]} ("Step 2")\n')


def test_blame_finds_the_failing_target_and_names_the_patch(tmp_path):
    options, _ = create_series(
        tmp_path,
        {S390_PATH: mini.get_files()[S390_PATH] + ERROR},
        append_to_core("int a;\n"),
        base_files={"kxlab.toml": mini.format_settings("x86_64", "s390x")},
    )
    completed = mini.run_kxlab(tmp_path, "blame", *export_patches(tmp_path, options))
    assert completed.stdout.startswith("s390x-gcc-mini: build: ")
    assert completed.stdout.endswith('Introduced by patch 1 of 2 ("Step 1")\n')


def test_blame_ignores_a_different_fault_that_was_fixed(tmp_path):
    passing_change = append_to_main("int a;\n")
    options, commits = create_series(
        tmp_path,
        passing_change,
        append_to_core(OTHER_ERROR),
        append_to_core(),
        append_to_core(ERROR),
    )
    assert f"by commit {commits[3][:12]}" in mini.run_kxlab(tmp_path, "blame", *options).stdout


def test_blame_is_inconclusive_next_to_a_commit_without_a_result(tmp_path):
    options, _ = create_series(
        tmp_path,
        append_to_main("int a;\n"),
        append_to_core(ERROR),
        append_to_core(WARNING),
        append_to_main("int b;\n"),
    )
    completed = mini.run_kxlab(tmp_path, "blame", *options)
    assert completed.returncode == 3
    assert [
        patch_number for patch_number in range(1, 5) if f"Step {patch_number}" in completed.stdout
    ] == [2, 3]
    assert "Introduced" not in completed.stdout


def test_blame_follows_a_merge_into_its_branch(tmp_path):
    options, _ = create_series(tmp_path, append_to_main("int a;\n"))
    tree = tmp_path / "linux"
    mini.run_git(tree, "checkout", "-q", "-b", "topic", options[3])
    topic = [
        mini.commit_changes(tree, append_to_core(code))
        for code in ("int b;\n", WARNING, WARNING + "int c;\n")
    ]
    mini.run_git(tree, "checkout", "-q", "main")
    mini.run_git(tree, "merge", "-q", "--no-edit", "topic")
    assert f"by commit {topic[1][:12]}" in mini.run_kxlab(tmp_path, "blame", *options).stdout


def test_blame_of_a_passing_series(tmp_path):
    options, _ = create_series(tmp_path, append_to_core("int a;\n"))
    completed = mini.run_kxlab(tmp_path, "blame", *options)
    assert completed.returncode == 0
    assert "no finding to blame" in completed.stdout


@given(st.data(), st.integers(1, 40))
def test_bisection_never_excludes_the_first_bad_index(data, count):
    first_bad_index = data.draw(st.integers(0, count - 1))
    skipped_indices = data.draw(st.sets(st.integers(0, count - 1))) - {count - 1}
    candidates = bisect_indices(
        count, lambda index: None if index in skipped_indices else index >= first_bad_index
    )
    assert first_bad_index in candidates
    assert set(candidates[:-1]) <= skipped_indices


def test_git_bisect_run_finds_the_commit(tmp_path):
    options, commits = create_series(
        tmp_path,
        append_to_main("int a;\n"),
        append_to_main("int b;\n"),
        append_to_core(WARNING),
        append_to_main("int c;\n"),
    )
    tree = tmp_path / "linux"
    mini.run_git(tree, "bisect", "start", "HEAD", options[3])
    command = ["git", "bisect", "run", *mini.build_command("run", "--bisect", *options[2:])]
    subprocess.run(command, cwd=tree, env=mini.build_environment(tmp_path), check=True)
    assert mini.run_git(tree, "rev-parse", "refs/bisect/bad") == commits[2]


@pytest.mark.parametrize(
    ("base_files", "extra_options", "expected_status"),
    [
        (append_to_main(ERROR), [], 125),
        (None, ["--cc", "gcc-99"], 125),
        (None, ["--arch", "vax"], 128),
        (None, ["--base", ""], 128),
    ],
    ids=["base is broken", "no such compiler", "bad input", "no base"],
)
def test_bisect_marks_no_commit_bad_without_a_finding(
    tmp_path, base_files, extra_options, expected_status
):
    options, _ = create_series(tmp_path, append_to_core("int a;\n"), base_files=base_files)
    assert mini.run_change(tmp_path, *options, "--bisect", *extra_options).status == expected_status
