"""Runs --each-patch on a generated series under a limit on open files."""

import subprocess

from kxlab.model.result import load_result
from support import mini


def check_series_under_limit(directory, patch_count, descriptor_limit):
    tree = mini.create_repository(directory / "linux")
    for index in range(patch_count):
        mini.commit_changes(
            tree, {"kernel/core.c": mini.CORE_SOURCE + f"int counter = {index + 1};\n"}
        )
    options = "--tree", tree, "--base", f"HEAD~{patch_count}", "--out", directory / "out"
    command = mini.build_command("run", "--each-patch", "--jobs", 2, *options)
    completed = subprocess.run(
        ["sh", "-c", f'ulimit -n {descriptor_limit} && exec "$@"', "sh", *command],
        env=mini.build_environment(directory),
        capture_output=True,
        text=True,
    )
    assert completed.returncode == 0, completed.stderr[-2000:] + completed.stdout[-2000:]
    assert len(load_result(directory / "out").targets[0].steps) == patch_count
