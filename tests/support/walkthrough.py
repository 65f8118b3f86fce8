"""Runs the commands of docs/walkthrough.md on the miniature tree, with the fake QEMU."""

import os
import re
import subprocess
from pathlib import Path

from support import fake_qemu, mini

PAGE_PATH = Path(__file__).parents[2] / "docs/walkthrough.md"
GIT_ENV = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_AUTHOR_NAME": "kxlab tests",
    "GIT_AUTHOR_EMAIL": "tests@example.org",
    "GIT_COMMITTER_NAME": "kxlab tests",
    "GIT_COMMITTER_EMAIL": "tests@example.org",
}


def check_walkthrough(directory, bin_directory):
    """Follow the page in `directory` with the `kxlab` in `bin_directory`, and assert each step."""
    tree = fake_qemu.create_repository(directory / "linux")
    mini.run_git(tree, "branch", "--move", "master")
    mini.run_git(tree, "switch", "--create", "topic")
    fixed_source = fake_qemu.add_switch_instructions(1)
    mini.commit_changes(tree, {"kernel/core.c": fixed_source + "static int unused_count;\n"})
    env = mini.build_environment(directory, fake_qemu.install_launchers(directory) | GIT_ENV)
    env["PATH"] = f"{bin_directory}{os.pathsep}{env['PATH']}"

    def run_script(script, expected_status):
        completed = subprocess.run(
            ["sh", "-ec", script], cwd=tree, env=env, capture_output=True, text=True
        )
        assert completed.returncode == expected_status, completed.stderr + completed.stdout
        return completed.stdout

    scripts = re.findall(r"(?s)```sh\n(.*?)```", PAGE_PATH.read_text())
    first_run, second_run, format_series, final_run = scripts

    report = run_script(first_run, 1)
    assert report.startswith("FAIL")
    assert "unused_count" in report
    assert "unused_count" in (directory / "v1/report.html").read_text()

    mini.edit_files(tree, {"kernel/core.c": fixed_source})
    _, verdict, report_and_comparison = run_script(second_run, 0).partition("PASS")
    assert verdict
    assert "unused_count" in report_and_comparison

    run_script(format_series, 0)
    summary = (directory / "summary.txt").read_text()
    assert "x86_64" in summary
    assert summary in (directory / "outgoing/0000-cover-letter.patch").read_text()

    assert run_script(final_run, 0).startswith("PASS")
