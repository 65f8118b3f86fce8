"""Runs kxlab on the distribution's kernel, with patches made from edits to its text.

An edit is (path, old, new), where `old` occurs once. Faults are kept in this form, in
tests/faults/, so that they still apply after a security update of the kernel package.
"""

import difflib
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kxlab.cache import Cache
from kxlab.model.result import Result, load_result
from kxlab.source.resolution import DISTRIBUTION_TARBALL, SourceOptions, resolve_sources
from kxlab.source.store import SourceStore

DEFAULT_ARCHES = ("x86_64", "arm64", "riscv64", "s390x", "sparc64")
SCHED_CORE_PATH = "kernel/sched/core.c"
EXAMPLE_SERIES = Path(__file__).parents[2] / "examples" / "inline-switch-tail"
# These checks compile each touched file under about ten further configs.
OBJECT_CHECKS = ("compile", "series")
SKIP_OBJECT_CHECKS = ("--skip", ",".join(OBJECT_CHECKS))
# For a run that names no test. The tests that kxlab picks need the wide kernels.
SKIP_PICKED_TESTS = ("--skip", "tests")
# These need the wide and the sanitized kernels, and take a minute for each patch.
SKIP_PROGRAM_CHECKS = ("--skip", "syscalls,sanitize")
# Leaves boot, size and bench.
SKIP_SLOW_CHECKS = (*SKIP_OBJECT_CHECKS, *SKIP_PROGRAM_CHECKS, *SKIP_PICKED_TESTS)
KXLAB_COMMAND = (sys.executable, "-m", "kxlab")
# `bench` and `tests` add wide targets, unless they run under this command.
LEAN_KXLAB_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("lean_kxlab.py")))


@cache
def read_original_source(path):
    with Cache() as source_cache:
        source_store = SourceStore(source_cache)
        source = resolve_sources(
            SourceOptions(tree=str(DISTRIBUTION_TARBALL)), source_store, None
        ).sources.base
        return source_store.read_text(source, path)


def write_patch(file, *edits, after=()):
    """Write a patch to `file` that applies `edits` on top of the edits in `after`."""

    def apply_edits(path, selected_edits):
        text = read_original_source(path)
        for _, old, new in (edit for edit in selected_edits if edit[0] == path):
            assert text.count(old) == 1, f"{old!r} occurs {text.count(old)} times in {path}"
            text = text.replace(old, new)
        return text.splitlines(keepends=True)

    lines = []
    for path in dict.fromkeys(path for path, _, _ in edits):
        base_lines, patched_lines = apply_edits(path, after), apply_edits(path, (*after, *edits))
        lines += difflib.unified_diff(base_lines, patched_lines, f"a/{path}", f"b/{path}")
    file.write_text("".join(lines))
    return file


def insert_before(anchor, code, path=SCHED_CORE_PATH):
    return path, anchor, code + anchor


def insert_in_switch(code):
    """Return an edit that adds `code` to finish_task_switch, after the runqueue is unlocked."""
    return insert_before("\tkcov_finish_switch(current);\n", code)


def wrap_in_ifdef(option, code):
    return f"#ifdef CONFIG_{option}\n{code}#endif\n"


@dataclass
class CompletedRun:
    status: int
    stdout: str
    stderr: str
    output_directory: Path
    result: Result | None

    @property
    def kernel_targets(self):
        """The targets that link a kernel, without the wide ones that checks add."""
        targets = self.result.targets
        return [t for t in targets if not t.objects_only and not t.profile.startswith("wide")]

    def get_target(self, arch):
        [matching_target] = [target for target in self.kernel_targets if target.arch == arch]
        return matching_target

    @property
    def finding_kinds(self):
        """The kinds of finding, by architecture, of the kernel targets that have any."""
        targets = self.kernel_targets
        return {t.arch: {str(f.kind) for f in t.findings} for t in targets if t.findings}

    def get_hook_result(self, arch, name):
        [matching_hook] = [hook for hook in self.get_target(arch).hooks if hook.name == name]
        return matching_hook.evidence


def run_kxlab(*arguments, cwd=None, env=None, lean_only=False):
    command = [*(LEAN_KXLAB_COMMAND if lean_only else KXLAB_COMMAND), *map(str, arguments)]
    completed = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    print(completed.stderr, completed.stdout)
    return completed


def run_with_edits(directory, *edits, options=(), env=None, compile_objects=False, lean_only=False):
    """Run `kxlab run` in `directory`, with a patch generated from `edits`, if any.

    OBJECT_CHECKS are skipped, unless `compile_objects` is true or `options` has --check.
    `tests` is skipped, unless `options` has --check or names a test.
    `syscalls` and `sanitize` are skipped, and no check adds a wide target, unless `options` has
    --check. `lean_only` leaves the wide targets out then too.
    """
    if "--check" not in options:
        lean_only = True
        options = [*options, *SKIP_PROGRAM_CHECKS]
        if not compile_objects:
            options += SKIP_OBJECT_CHECKS
    if not {"--check", "--test", "--kselftest", "--kunit"}.intersection(options):
        options = [*options, *SKIP_PICKED_TESTS]
    patch = ["--patch", write_patch(directory / "change.patch", *edits)] if edits else []
    output_directory = directory / "out"
    arguments = ["run", *patch, *options, "--out", output_directory]
    completed = run_kxlab(*arguments, cwd=directory, env=env, lean_only=lean_only)
    result = load_result(output_directory) if (output_directory / "result.json").exists() else None
    return CompletedRun(
        completed.returncode, completed.stdout, completed.stderr, output_directory, result
    )


def run_without_object_targets(directory, *edits, options=()):
    """As `run_with_edits`, with `compile` on the kernels alone."""
    settings_patch = directory / "settings.patch"
    settings_patch.write_text(
        "--- /dev/null\n+++ b/kxlab.toml\n@@ -0,0 +1 @@\n+allmodconfig = false\n"
    )
    options = [*options, "--prereq", settings_patch]
    return run_with_edits(directory, *edits, options=options, compile_objects=True)


def replay_build(command, directory):
    """Run a build's replay `command` below `directory`, and return the path of its vmlinux."""
    subprocess.run(["sh", "-c", command], env=os.environ | {"TMPDIR": str(directory)}, check=True)
    [vmlinux] = directory.glob("*/vmlinux")
    return vmlinux
