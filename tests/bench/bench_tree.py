"""The git tree that every tool is timed on, and the changes to it."""

import os
import random
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from kxlab.config.architecture import DATA_DIRECTORY
from kxlab.source.resolution import DISTRIBUTION_TARBALL

EXAMPLE_SERIES = (DATA_DIRECTORY / "examples" / "inline-switch-tail").resolve()
SCHED_CORE_PATH, SWITCH_ANCHOR = (
    "kernel/sched/core.c",
    "\tfinish_arch_post_lock_switch();\n\tkcov_finish_switch",
)
# Builds and boots of one config, as the other tools do.
KERNEL_CHECKS = ("--check", "boot,size,bench")
LEAN_CHECKS = (*KERNEL_CHECKS, "--profile", "lean")
_IDENTITY_OPTIONS = ("-c", "user.name=kxlab bench", "-c", "user.email=bench@example.org")


@dataclass(frozen=True)
class BenchWorkspace:
    directory: Path

    @property
    def log_path(self):
        return self.directory / "log"

    def time_command(self, *argv, cwd=None, env=None, status=0):
        """Return the duration of `argv` in seconds. Exit if its exit status is not `status`."""
        with self.log_path.open("w") as log:
            start_time = time.monotonic()
            completed = subprocess.run(
                [str(argument) for argument in argv],
                cwd=cwd or self.directory,
                env=env,
                stdin=subprocess.DEVNULL,
                # virtme-ng opens its output again by path, which works only for a pipe.
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
            seconds = time.monotonic() - start_time
            log.write(completed.stdout)
        if completed.returncode != status:
            raise SystemExit(
                f"{argv[0]} exited with status {completed.returncode}: see {self.log_path}"
            )
        return seconds

    def run_git(self, tree, *arguments):
        self.time_command("git", *_IDENTITY_OPTIONS, "-c", "gc.auto=0", *arguments, cwd=tree)

    def reset_tree(self):
        """Reset the tree to the tag `base`: the distribution's source plus its build fixes."""
        tree = self.directory / "linux"
        if not (tree / ".git/refs/tags/base").exists():
            tree.mkdir(parents=True, exist_ok=True)
            self.time_command("tar", "-xf", DISTRIBUTION_TARBALL, "--strip-components=1", cwd=tree)
            # Debian's .gitignore matches everything, so git would skip the untracked-file scan.
            ignore_rules = (tree / ".gitignore").read_text()
            (tree / ".gitignore").write_text(ignore_rules.replace("\n/*\n", "\n"))
            self.run_git(tree, "init", "-q")
            for fix in sorted(DATA_DIRECTORY.glob("arches/*/fixes/*.patch")):
                subprocess.run(["git", "apply", fix], cwd=tree)
            self.run_git(tree, "-c", "core.compression=1", "add", "-f", ".")
            self.run_git(tree, "commit", "-qm", "Base")
            self.run_git(tree, "tag", "base")
        self.run_git(tree, "reset", "-q", "--hard", "base")
        return tree

    def clone_tree(self, name):
        """Clone the tree to `name`, for a tool that builds inside its source tree."""
        self.time_command("rm", "-rf", self.directory / name)
        self.run_git(self.directory, "clone", "-q", "--shared", self.reset_tree(), name)
        return self.directory / name

    def apply_series(self, tree):
        self.run_git(tree, "am", "-q", *sorted(EXAMPLE_SERIES.glob("*.patch")))


def open_workspace(directory):
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    workspace = BenchWorkspace(Path(directory).absolute())
    workspace.directory.mkdir(parents=True, exist_ok=True)
    return workspace


def insert_instruction(
    tree, path=SCHED_CORE_PATH, anchor=SWITCH_ANCHOR, code='\tasm volatile("" : : "r"({number}));\n'
):
    """Insert `code` before `anchor` with a random constant, so that every cache misses."""
    file, text = tree / path, (tree / path).read_text()
    assert text.count(anchor) == 1, f"expected exactly one occurrence of {anchor!r} in {path}"
    file.write_text(
        text.replace(anchor, code.format(number=random.randrange(2**15, 2**30)) + anchor)
    )
