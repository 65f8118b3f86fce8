"""A new check needs one module and one registry line, and appears in every report."""

import shutil
from functools import partial
from pathlib import Path

import pytest

import kxlab
from kxlab.model.result import load_result
from support import mini

TOY_CHECK = """
from kxlab.checks.protocol import Check
from kxlab.model.findings import CheckResult, Kind, Measurement, create_finding


class ToyCheck(Check[int]):
    name = "toy"
    evidence_type = int

    def collect_evidence(self, context):
        config = context.resolve_config(context.job.sources.patched).result()
        assert config["SMP"] == "y"
        lines = [text for hunk in context.job.hunks for _, text in hunk.get_changed_lines("+")]
        return sum("XXX" in text for text in lines)

    def evaluate_target(self, evidence, policy):
        finding = create_finding("toy", "marker", Kind.WARNING, "a marker was left in")
        metric = Measurement("markers", 0, evidence)
        return CheckResult(findings=(finding,) if evidence else (), metrics=(metric,))

    def evaluate_run(self, evidence_by_target, change, policy):
        advice = create_finding("toy", "all", Kind.WARNING, f"seen {len(evidence_by_target)} times")
        return CheckResult(advisories=(advice,))
"""
REGISTRY_LINE = '    "kxlab.checks.toy:ToyCheck",\n'


@pytest.fixture
def run_kxlab(tmp_path):
    """Runs a copy of the package that has the toy check."""
    package = shutil.copytree(Path(kxlab.__file__).parent, tmp_path / "harness/kxlab")
    (package / "checks/toy.py").write_text(TOY_CHECK)
    registry, anchor = package / "checks/registry.py", "_CHECK_CLASSES = (\n"
    registry.write_text(registry.read_text().replace(anchor, anchor + REGISTRY_LINE))
    return partial(mini.run_kxlab, tmp_path, env={"PYTHONPATH": str(package.parent)})


@pytest.fixture
def series(tmp_path):
    """Options for three commits on two targets. The second commit adds the marker."""
    tree = mini.create_repository(
        tmp_path / "linux", {"kxlab.toml": mini.format_settings("x86_64", "arm64")}
    )
    base = mini.run_git(tree, "rev-parse", "HEAD")
    additions = "int first;\n", "int XXX;\n", "int third;\n"
    for count in (1, 2, 3):
        mini.commit_changes(
            tree, {"kernel/core.c": mini.CORE_SOURCE + "".join(additions[:count])}, f"Step {count}"
        )
    return "--tree", tree, "--base", base


def test_the_check_appears_in_merged_shards_and_each_report(run_kxlab, series, tmp_path):
    for arch in ("x86_64", "arm64"):
        assert run_kxlab("run", *series, "--shard", arch, "--out", arch).returncode == 1
    assert run_kxlab("merge", "x86_64", "arm64", "--out", "all").returncode == 1
    for target in load_result(tmp_path / "all").targets:
        assert [finding.key for finding in target.findings] == ["toy:marker"]
        assert target.evidence["toy"] == 1
    for name in ("terminal", "markdown", "text", "junit", "html"):
        text = run_kxlab("report", "all", "--format", name, "--verbose").stdout.replace("`", "")
        for expected in (
            "toy: fail",
            "a marker was left in",
            "toy:marker",
            "markers: 1",
            "seen 2 times",
        ):
            assert expected in text, name


def test_the_check_runs_without_a_kernel_build_and_can_be_accepted(run_kxlab, series, tmp_path):
    assert run_kxlab("run", *series, "--check", "toy", "--accept", "toy:marker").returncode == 0
    assert not (tmp_path / "cache/v1/builds").exists()


def test_each_patch_and_blame_name_its_commit(run_kxlab, series):
    options = *series, "--arch", "x86_64"
    completed = run_kxlab("run", *options, "--each-patch")
    assert completed.returncode == 1
    assert '"Step 2"): a marker was left in' in " ".join(completed.stdout.split())
    assert run_kxlab("blame", *options).stdout.endswith('("Step 2")\n')
