"""Runs modpost, sparse and the preprocessor for an object that has just been compiled."""

import re
import shlex
from collections.abc import Collection

from kxlab import process
from kxlab.build import inputs, logs
from kxlab.build.host_failure import check_host_failure
from kxlab.build.workspace import BuildWorkspace
from kxlab.model.records import Diagnostic

SPARSE_OPTIONS = "-fmax-warnings=unlimited"

_TIMEOUT_SECONDS = 300
# modpost reports every other symbol as undefined, because it is given a single object.
_SINGLE_OBJECT_FAULT = re.compile(
    r"section mismatch|EXPORT_SYMBOL used for|local symbol .* was exported"
    r"|is not terminated|__ex_table"
)


def run_modpost(workspace: BuildWorkspace, object_path: str) -> list[Diagnostic]:
    script = f"test ! -x scripts/mod/modpost || scripts/mod/modpost {shlex.quote(object_path)} 2>&1"
    lines = filter(_SINGLE_OBJECT_FAULT.search, _run_script(workspace, script).split("\n"))
    return logs.parse_warnings([line.replace("ERROR: ", "WARNING: ", 1) for line in lines])


def run_sparse(workspace: BuildWorkspace, object_path: str, check_flags: str) -> list[Diagnostic]:
    """`check_flags` is kbuild's CHECKFLAGS. sparse's errors are returned as warnings."""
    command = inputs.read_compile_command(workspace.sandbox.output_directory, object_path)
    if not command.endswith(".c"):
        return []
    sparse = shlex.quote(str(process.find_program("sparse")))
    script = f"{sparse} {SPARSE_OPTIONS} {check_flags} {command.partition(' ')[2]} 2>&1"
    output = _run_script(workspace, script).replace(": error: ", ": warning: ")
    return logs.parse_warnings(output.split("\n"))


def find_active_lines(
    workspace: BuildWorkspace, object_path: str, paths: Collection[str]
) -> dict[str, frozenset[int]]:
    """For each of `paths`, the lines that the preprocessor keeps for `object_path`."""
    command = inputs.read_compile_command(workspace.sandbox.output_directory, object_path)
    if not (paths and command):
        return {}
    output = _run_script(workspace, f"{command} {inputs.PREPROCESS_OPTIONS}")
    return inputs.parse_active_lines(output, "", paths)


def _run_script(workspace: BuildWorkspace, script: str) -> str:
    """The script's output, with paths relative to the source root."""
    sandbox = workspace.sandbox
    with workspace.job_server.acquire_slot():
        completed = process.run_command(
            sandbox.wrap_command(["sh", "-c", script]), check=False, timeout=_TIMEOUT_SECONDS
        )
    if completed.status:
        check_host_failure(completed.stderr, sandbox.output_directory)
    return completed.text.replace(f"{sandbox.source_mount_point}/", "")
