"""The plan is computed once, and shards and the verdict are validated against it."""

import json
from functools import partial

import pytest
from msgspec.structs import replace

from kxlab.config.settings import Settings
from kxlab.errors import InputError
from kxlab.gate import plan as gate_plan
from kxlab.gate import shards
from kxlab.gate.checkout import Checkout
from kxlab.model.base import Sides
from kxlab.model.findings import CheckResult
from kxlab.model.plan import PlannedTarget, RunPlan
from kxlab.model.result import load_result, save_result
from kxlab.model.spec import Fragment, TargetSpec
from kxlab.pipeline import plan_file, planner, target_matrix
from kxlab.pipeline.request import Request
from support import mini, results

COMMITS = Sides("a" * 40, "b" * 40)
SPEC = TargetSpec("x86_64")


def compute_plan(request):
    options = target_matrix.create_job_options(request, Settings())
    return planner.compute_plan(request, Settings(), options, None, COMMITS, (), None)


def load_plan(plan, path, commits=COMMITS, **fields):
    plan_file.save_plan(plan, path)
    request = Request(plan=str(path), shard="x86_64", **fields)
    options = target_matrix.create_job_options(request, Settings())
    return plan_file.load_plan(request, Settings(), options, commits)


def test_an_architecture_without_checks_gets_no_shard_and_no_tree_is_imported(
    github, tmp_path, monkeypatch
):
    monkeypatch.setenv("KXLAB_CACHE", str(tmp_path / "cache"))
    configuration = (
        'check = "boot"\n[[target]]\narch = "x86_64"\n'
        '[[target]]\nname = "objects"\narch = "arm64"\nboot = false\n'
    )
    # The repository has no Kconfig, so importing it would raise InputError.
    commit = github.commit_files("main", {"kxlab.toml": configuration})
    checkout = Checkout(github.origin)
    request = gate_plan.create_request(checkout, commit, "", "")
    outputs = gate_plan.compute_step_outputs(
        gate_plan.get_plan(checkout, request, resolve_auto=True), ""
    )
    assert (outputs["shards"], outputs["auto-toolchains"]) == ('["x86_64"]', "")


def test_a_shard_installs_the_compilers_of_all_its_targets():
    request = Request(cc=("gcc", "clang"))
    options = target_matrix.create_job_options(request, Settings())
    changed_paths = ["arch/powerpc/kernel/irq.c"]
    plan = planner.compute_plan(request, Settings(), options, None, COMMITS, changed_paths, None)
    toolchains = {
        shard: gate_plan.compute_step_outputs(plan, shard)["toolchains"].split()
        for shard in ("x86_64", "riscv64")
    }
    assert any(name.startswith(("powerpc", "ppc")) for name in toolchains["x86_64"])
    assert toolchains["riscv64"] == ["riscv64", "clang"]


def test_every_target_of_a_default_plan_belongs_to_one_shard():
    plan = compute_plan(Request())
    shard_names = json.loads(gate_plan.compute_step_outputs(plan, "")["shards"])
    specs = [spec for name in shard_names for spec in gate_plan.list_shard_targets(plan, name)]
    assert sorted(spec.id for spec in specs) == sorted(target.spec.id for target in plan.targets)
    assert shard_names == ["x86_64", "arm64", "riscv64", "s390x", "sparc64"]


def test_a_plan_is_rejected_for_another_change_or_other_options(tmp_path):
    load_saved = partial(load_plan, compute_plan(Request()), tmp_path / "plan.json")
    assert load_saved() == compute_plan(Request())
    with pytest.raises(InputError, match="another change"):
        load_saved(replace(COMMITS, patched="c" * 40))
    for fields in ({"kunit": ("list",)}, {"cc": ("clang",)}, {"skipped_checks": ("size",)}):
        with pytest.raises(InputError, match="other options"):
            load_saved(**fields)


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ([], "no target"),
        ([(SPEC, ("size",))] * 2, "same id"),
        ([(SPEC, ())], "checks must be"),
        ([(SPEC, ("unknown",))], "checks must be"),
        ([(replace(SPEC, name="a/../../b"), ("size",))], "directory name"),
        ([(replace(SPEC, arch="amd64"), ("size",))], "unknown architecture"),
        ([(replace(SPEC, cc="sh"), ("size",))], "unknown compiler"),
        ([(replace(SPEC, name="a", profile="../b"), ("size",))], "unknown profile"),
        ([(replace(SPEC, defconfig="--help"), ("size",))], "defconfig and fragments"),
        ([(replace(SPEC, fragments=("../a",)), ("size",))], "defconfig and fragments"),
        ([(replace(SPEC, config=Fragment("a", "b")), ("size",))], "not a Kconfig setting"),
    ],
)
def test_invalid_targets_are_rejected(tmp_path, targets, expected):
    plan = replace(
        compute_plan(Request()), targets=tuple(PlannedTarget(*fields) for fields in targets)
    )
    with pytest.raises(InputError, match=expected):
        load_plan(plan, tmp_path / "plan.json")


def test_saving_does_not_overwrite_another_file(tmp_path):
    path = tmp_path / "notes"
    path.write_text("notes")
    with pytest.raises(InputError, match="not a kxlab plan"):
        plan_file.save_plan(compute_plan(Request()), path)
    assert path.read_text() == "notes"


@pytest.mark.parametrize(
    ("arch", "checks", "expected_messages"),
    [
        ("x86_64", ("size",), ()),
        ("x86_64", ("size", "boot"), ("x86_64-gcc-lean has no result of the check boot",)),
        ("arm64", ("size",), ("arm64-gcc-lean has no result",)),
    ],
)
def test_the_verdict_needs_every_planned_result(tmp_path, arch, checks, expected_messages):
    target = results.create_target(checks={"size": CheckResult()})
    shard = save_result(
        results.create_passing_result(planned=(target.id,), targets=(target,)), tmp_path / "shard"
    )
    path, targets = tmp_path / "plan.json", (PlannedTarget(TargetSpec(arch), checks),)
    plan_file.save_plan(RunPlan(revision_ids=COMMITS, options_id="", targets=targets), path)
    result = shards.collect_shards([shard], tmp_path / "out", plan_path=str(path))
    assert result.missing_result_messages == expected_messages
    assert result.verdict == ("unjudged" if expected_messages else "pass")
    path.unlink()
    assert (
        shards.collect_shards([shard], tmp_path / "out", plan_path=str(path)).verdict == "unjudged"
    )


def test_run_writes_a_plan_and_a_shard_runs_exactly_it(tmp_path):
    tree = mini.create_repository(
        tmp_path / "linux", {"kxlab.toml": mini.format_settings("x86_64", "arm64")}
    )
    mini.commit_changes(
        tree, {"kernel/core.c": mini.CORE_SOURCE + "int added;\n"}, "Add a variable"
    )
    run = partial(mini.run_kxlab, tmp_path, "run", "--tree", tree, "--base", "HEAD~")
    planned = run("--plan", "plan.json")
    assert (planned.returncode, planned.stdout) == (0, "x86_64\narm64\n"), planned.stderr
    plan = json.loads((tmp_path / "plan.json").read_text())
    plan["targets"][0]["spec"]["name"] = "edited"
    plan["targets"][0]["checks"] = ["compile"]
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    run("--plan", "plan.json", "--shard", "x86_64", "--out", "out")
    [target] = load_result(tmp_path / "out").targets
    assert (target.id, list(target.checks)) == ("x86_64-gcc-edited", ["compile"])
