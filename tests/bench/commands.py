"""Times the commands that build nothing, on small and large inputs, and prints a table.

usage: commands.py DIRECTORY [INPUT...]
"""

import mailbox
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from bench_tree import EXAMPLE_SERIES, KERNEL_CHECKS, insert_instruction, open_workspace

from kxlab.cli.status import UNJUDGED
from kxlab.model.result import load_result

REPEAT_COUNT = 5
PATCH_COUNT = 100
LARGE_PROFILE = "defconfig+size+nohz"


def create_series_mbox(workspace):
    tree, file = workspace.reset_tree(), workspace.directory / "series.mbox"
    for patch_index in range(PATCH_COUNT):
        insert_instruction(tree)
        workspace.run_git(tree, "commit", "-qam", f"sched: add instruction {patch_index}")
    workspace.run_git(tree, "format-patch", "-q", "--cover-letter", f"--output={file}", "base")
    assert len(mailbox.mbox(file)) == PATCH_COUNT + 1
    return ["--patch", file, "--arch", "x86_64", "--accept-growth", "a benchmark"]


INPUTS = {
    "lean": lambda _: ["--patch", EXAMPLE_SERIES, "--arch", "x86_64"],
    "defconfig": lambda _: [
        "--patch",
        EXAMPLE_SERIES,
        "--arch",
        "x86_64",
        "--profile",
        LARGE_PROFILE,
        "--quick",
    ],
    "100-patches": create_series_mbox,
}


def measure_peak_memory(command):
    """Return the peak RSS of `command` in MB, excluding its child processes."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            peak = max(peak, psutil.Process(child.pid).memory_info().rss)
            time.sleep(0.02)
    if child.returncode:
        raise SystemExit(f"kxlab exited with status {child.returncode}")
    return peak / 1e6


def measure_input(workspace, name):
    output_directory, options = workspace.directory / name, INPUTS[name](workspace)
    run_command = [
        "kxlab",
        "run",
        "--tree",
        workspace.reset_tree(),
        "--base",
        "base",
        *options,
        *KERNEL_CHECKS,
        *(() if "--profile" in options else ("--profile", "lean")),
        "--out",
        output_directory,
    ]
    # A new kernel parameter forces a cache miss for the boots and measurements.
    run_command += ["--append", f"kxlab.bench={random.randrange(2**30)}"]
    yield "Peak memory of `run`", f"{measure_peak_memory(run_command):.0f} MB"
    [target] = load_result(output_directory).targets
    kernels = [
        Path(build.output_directory, "vmlinux")
        for build in (target.build.base, target.build.patched)
    ]
    commands = {
        "`run`, again": run_command[1:],
        "`size`": ["size", *kernels],
        "`report`": ["report", output_directory],
        "`report -f html`": ["report", output_directory, "-f", "html"],
        "`compare`": ["compare", output_directory, output_directory],
        "`asm __schedule`": ["asm", "__schedule", output_directory],
        "`merge`": ["merge", output_directory, "--out", workspace.directory / "merged"],
        "`--help`": ["--help"],
    }
    for label, arguments in commands.items():
        status = UNJUDGED if arguments[0] == "merge" and "--quick" in options else 0
        durations = [
            workspace.time_command("kxlab", *arguments, status=status) for _ in range(REPEAT_COUNT)
        ]
        yield label, f"{statistics.median(durations):.2f} s"


def main(directory, *names):
    workspace = open_workspace(directory)
    if unknown := set(names) - INPUTS.keys():
        raise SystemExit(
            f"Unknown inputs: {', '.join(unknown)}. The inputs are {', '.join(INPUTS)}."
        )
    columns = {name: dict(measure_input(workspace, name)) for name in names or INPUTS}
    print("| |", " | ".join(columns), "|\n|" + "---|" * (len(columns) + 1))
    for row in next(iter(columns.values())):
        print("|", " | ".join([row, *(figures[row] for figures in columns.values())]), "|")


if __name__ == "__main__":
    main(*sys.argv[1:])
