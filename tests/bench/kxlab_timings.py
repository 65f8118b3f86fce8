"""Times kxlab. Each measure_* generator yields (name, seconds) or (name, object count)."""

import os
import statistics
import subprocess
import time

from bench_tree import LEAN_CHECKS, insert_instruction
from peer_timings import prepare_make_build

X86_OPTIONS = (*LEAN_CHECKS, "--arch", "x86_64")
DRIVER_EDIT = "drivers/hwmon/lm77.c", "\tmutex_init(&data->update_lock);\n"
REPEAT_COUNT = 3


def time_run(workspace, tree, *options, env=None, base="base"):
    command = ("kxlab", "run", "--base", base, "--out", workspace.directory / "out", *options)
    return workspace.time_command(*command, cwd=tree, env=env)


def clear_cache(workspace):
    workspace.time_command("rm", "-rf", workspace.directory / "cache")
    os.sync()
    return {**os.environ, "KXLAB_CACHE": str(workspace.directory / "cache")}


def time_cold_example(workspace, *options):
    tree = workspace.reset_tree()
    workspace.apply_series(tree)
    return time_run(workspace, tree, *options, env=clear_cache(workspace))


def measure_cold(workspace):
    yield "kxlab.cold", time_cold_example(workspace, *X86_OPTIONS)


def measure_example(workspace):
    yield "kxlab.example", time_cold_example(workspace)


def measure_quick(workspace):
    tree, env = workspace.reset_tree(), clear_cache(workspace)
    insert_instruction(tree)
    time_run(workspace, tree, *X86_OPTIONS, env=env)
    workspace.apply_series(workspace.reset_tree())
    yield "kxlab.quick", time_run(workspace, tree, *X86_OPTIONS, "--quick", env=env)


def time_edits(workspace, *options, series=False, edit=()):
    """Return the median duration for a new one-file edit, after one run to warm the cache."""
    durations = []
    for _ in range(REPEAT_COUNT + 1):
        tree = workspace.reset_tree()
        if series:
            workspace.apply_series(tree)
        insert_instruction(tree, *edit)
        durations.append(time_run(workspace, tree, *options))
    return statistics.median(durations[1:])


def measure_warm(workspace):
    yield "kxlab.edit", time_edits(workspace, *X86_OPTIONS)
    tree = workspace.reset_tree()
    for name, side in (("kxlab.exec", ["--unpatched"]), ("kxlab.exec-scan", [])):
        command = ("kxlab", "exec", "--arch", "x86_64", *side, "--", "uname", "-r")
        durations = [workspace.time_command(*command, cwd=tree) for _ in range(REPEAT_COUNT + 1)]
        yield name, statistics.median(durations[1:])


def measure_revision(workspace):
    yield "kxlab.revision", time_edits(workspace, *X86_OPTIONS, series=True)


def measure_all_arches(workspace):
    yield "kxlab.five", time_edits(workspace, *LEAN_CHECKS)


def measure_every_check(workspace):
    yield "kxlab.every-check", time_edits(workspace)
    tree = workspace.directory / "linux"
    yield (
        "kxlab.unchanged",
        statistics.median(time_run(workspace, tree) for _ in range(REPEAT_COUNT)),
    )


def measure_driver(workspace):
    tree = workspace.reset_tree()
    insert_instruction(tree, *DRIVER_EDIT)
    yield "kxlab.driver-cold", time_run(workspace, tree, env=clear_cache(workspace))
    yield "kxlab.driver", time_edits(workspace, edit=DRIVER_EDIT)
    yield "kxlab.driver-compile", time_edits(workspace, "--check", "compile", edit=DRIVER_EDIT)


def measure_compile_error(workspace):
    """Measure the time to the first compile error, which affects only the last architecture."""
    tree, env = workspace.reset_tree(), clear_cache(workspace)
    insert_instruction(tree, code="#ifdef CONFIG_SPARC64\n\ttypo_{number}++;\n#endif\n")
    start_time, command = time.monotonic(), ["kxlab", "run", "--base", "base"]
    with subprocess.Popen(command, cwd=tree, env=env, stderr=subprocess.PIPE) as child:
        error_printed = any(b"error" in line and b"typo_" in line for line in child.stderr)
        seconds = time.monotonic() - start_time
        child.terminate()
    assert error_printed
    yield "kxlab.error", seconds


def measure_moved_base(workspace):
    """Count the objects that are recompiled after base advances by three commits."""
    tree, run_make = prepare_make_build(workspace)
    for path in ("kernel/sys.c", "mm/mmap.c", "kernel/time/tick-internal.h"):
        with (tree / path).open("a") as file:
            file.write(f"extern int moved_{time.time_ns()};\n")
        workspace.run_git(tree, "commit", "-qam", f"Change {path}")
    run_make()
    yield "make.moved", workspace.log_path.read_text().count("\n  CC ")
    insert_instruction(tree)
    time_run(workspace, tree, *X86_OPTIONS, base="HEAD")
    log = workspace.directory / "out/x86_64-gcc-lean/base-build.log"
    yield "kxlab.moved", log.read_text().count("\n  CC ")
