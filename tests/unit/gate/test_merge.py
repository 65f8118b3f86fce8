import subprocess
import sys

import pytest
from msgspec.structs import replace

from kxlab.checks.size import SizeCheck, SizeEvidence
from kxlab.model.policy import Policy
from kxlab.model.result import load_result, save_result
from support import results

PLANNED = ("x86_64-gcc-lean", "arm64-gcc-lean")


@pytest.fixture
def create_shard(tmp_path):
    def save_shard(arch, growth=0, name=None, **changes):
        size_result = SizeCheck().evaluate_target(
            SizeEvidence(results.create_size(growth)), Policy()
        )
        target = results.create_target(arch, checks={"size": size_result})
        result = replace(
            results.create_passing_result(planned=PLANNED, targets=(target,)), **changes
        )
        return save_result(result, tmp_path / (name or arch)).parent

    return save_shard


@pytest.fixture
def run_merge(tmp_path):
    def run_merge_command(*shards):
        command = [sys.executable, "-m", "kxlab", "merge", *shards, "--out", tmp_path / "out"]
        return subprocess.run(command, capture_output=True, text=True)

    return run_merge_command


@pytest.mark.parametrize(("growth", "status"), [(0, 0), (50_000, 1)])
def test_the_verdict_is_recomputed_from_the_records(
    create_shard, run_merge, tmp_path, growth, status
):
    completed = run_merge(create_shard("arm64", growth), create_shard("x86_64") / "result.json")
    assert completed.returncode == status, completed
    assert tuple(target.id for target in load_result(tmp_path / "out").targets) == PLANNED


def test_a_missing_or_unreadable_shard_gives_unjudged(create_shard, run_merge, tmp_path):
    valid_shard, invalid_shard = create_shard("x86_64"), create_shard("arm64")
    assert run_merge(valid_shard).returncode == 3
    assert run_merge(valid_shard, invalid_shard, tmp_path / "absent").returncode == 3
    (invalid_shard / "result.json").write_text("{")
    assert run_merge(valid_shard, invalid_shard).returncode == 3
    assert any(
        "is not a kxlab result" in message
        for message in load_result(tmp_path / "out").missing_result_messages
    )
    assert run_merge(invalid_shard).returncode == 3


def test_a_finding_takes_precedence_over_a_missing_shard(create_shard, run_merge, tmp_path):
    assert run_merge(create_shard("x86_64", 50_000), tmp_path / "absent").returncode == 1


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        (
            {"change": replace(results.create_passing_result().change, patched_id="q")},
            "different changes",
        ),
        ({"policy": Policy(accept_growth="mine")}, "different policies"),
        ({"planned": PLANNED[1:]}, "different lists of targets"),
        ({"kxlab": "9"}, "different versions"),
        ({"targets": (results.create_target("x86_64"),)}, "x86_64-gcc-lean is in both"),
    ],
)
def test_incompatible_shards_are_rejected(
    create_shard, run_merge, tmp_path, changes, expected_message
):
    completed = run_merge(create_shard("x86_64"), create_shard("arm64", **changes))
    assert completed.returncode == 2
    assert expected_message in completed.stderr
    assert not (tmp_path / "out").exists()


def test_logs_are_copied_and_links_are_not(create_shard, run_merge, tmp_path):
    first = create_shard("x86_64")
    (tmp_path / "private").mkdir()
    (tmp_path / "private/file").write_text("private")
    (first / "logs").mkdir()
    (first / "logs/build.log").write_text("built")
    (first / "logs/file").symlink_to(tmp_path / "private/file")
    (first / "logs/directory").symlink_to(tmp_path / "private")
    run_merge(first, create_shard("arm64"))
    copied = {path.name: path.read_text() for path in (tmp_path / "out/logs").iterdir()}
    assert copied == {"build.log": "built"}


def test_merge_does_not_overwrite_a_shard(create_shard, run_merge):
    assert "--out is inside the shard" in run_merge(create_shard("x86_64", name="out")).stderr
