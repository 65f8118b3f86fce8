import subprocess
import sys

import pytest

from kxlab.model.result import save_result
from support.results import create_failing_result, create_passing_result


@pytest.fixture
def run_kxlab(tmp_path, monkeypatch):
    monkeypatch.setenv("KXLAB_CACHE", str(tmp_path))
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    save_result(create_passing_result(), tmp_path / "v1")
    save_result(create_failing_result(), tmp_path / "v2")

    def run_command(*arguments):
        command = [sys.executable, "-m", "kxlab", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run_command


def test_the_default_is_the_latest_run_with_resolved_log_paths(run_kxlab, tmp_path):
    (tmp_path / "latest").symlink_to("v2")
    completed = run_kxlab("report")
    assert completed.returncode == 0
    assert f"log: {tmp_path}/v2/arm64/smoke.log" in completed.stdout
    assert "\x1b" not in completed.stdout


@pytest.mark.parametrize(
    ("report_format", "expected_prefix"),
    [
        ("Markdown", "## kxlab PASS"),
        ("text", "kxlab PASS"),
        ("junit", "<?xml"),
        ("html", "<!doctype html>"),
        ("schema", '{\n "$schema"'),
    ],
)
def test_each_format_is_written_to_a_file(run_kxlab, tmp_path, report_format, expected_prefix):
    completed = run_kxlab("report", "v1/result.json", "--format", report_format, "-o", "output")
    assert (completed.returncode, completed.stdout) == (0, "")
    assert (tmp_path / "output").read_text().startswith(expected_prefix)


def test_compare(run_kxlab):
    assert "second: FAIL" in run_kxlab("compare", "v1", "v2/result.json").stdout


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["report"], "no latest run"),
        (["report", "absent"], "cannot read absent"),
        (["report", "other.json"], "not a kxlab result"),
        (["report", "newer.json"], "has schema 99"),
        (["report", "newer.json"], "Upgrade kxlab"),
        (["report", "v1", "-o", "absent/file"], "cannot write absent/file"),
    ],
)
def test_bad_input(run_kxlab, tmp_path, arguments, expected_message):
    (tmp_path / "other.json").write_text('{"schema": 1}')
    (tmp_path / "newer.json").write_text('{"schema": 99}')
    completed = run_kxlab(*arguments)
    assert completed.returncode == 2
    assert expected_message in completed.stderr
