"""Finds the new warnings of the tree's own kernel-doc on the files that a patch touches."""

import re
import shlex
from collections.abc import Sequence

from kxlab import process
from kxlab.build.builder import Builder
from kxlab.build.kernel_build import BuildConfiguration
from kxlab.build.sandbox import require_sandbox
from kxlab.checks.compile.fault import Fault, Severity
from kxlab.errors import HostError
from kxlab.model.base import Sides
from kxlab.model.change import Hunk
from kxlab.model.findings import Kind
from kxlab.model.records import Diagnostic
from kxlab.source.store import Source

_CACHE_FORMAT_VERSION = 1
_TIMEOUT_SECONDS = 300
_INPUT_NAME = "input.c"
_SCRIPTS = ("scripts/kernel-doc", "tools/docs/kernel-doc")
_IMPLEMENTATION_FILE = re.compile(r"(scripts|tools)/(.*/)?(kernel-doc|kdoc/)")
# The Perl script prints "PATH:LINE: warning: TEXT", and the Python one "Warning: PATH:LINE TEXT".
_DIAGNOSTIC = re.compile(
    r"(?m)^(?:\S+:(\d{1,9}): (?:warning|error):|(?:Warning|Error): \S+:(\d{1,9}):?) (.*)"
)
# A comment's position is not part of the fault.
_LINE_REFERENCE = re.compile(r"(?<=line )\d+")


def find_faults(
    builder: Builder,
    configuration: BuildConfiguration,
    sources: Sides[Source],
    hunks: Sequence[Hunk],
) -> list[Fault]:
    """The new kernel-doc warnings in the C files of `hunks`, including exempt hunks.

    This takes no ObjectCompiler, so that a patch to comments needs no prepared directory.
    `configuration` only selects the sandbox.
    """
    paths = [
        path
        for path in dict.fromkeys(hunk.path for hunk in hunks)
        if path.endswith((".c", ".h")) and not path.startswith("tools/")
    ]
    # Both sides use patched's script: a new check in it is no fault of the files.
    script = next(
        (name for name in _SCRIPTS if builder.source_store.read_bytes(sources.patched, name)), ""
    )
    if not script:
        return []
    runner = _KernelDocRunner(builder, configuration, sources.patched, script)
    patched = [each for path in paths for each in runner.check_file(sources.patched, path)]
    if not patched:
        return []
    base = [each for path in paths for each in runner.check_file(sources.base, path)]
    return [
        Fault(
            kind=Kind.WARNING,
            severity=Severity.STYLE,
            subject=f"{warning.path}: kernel-doc: {warning.key}",
            message=warning.message,
            lines=warning.lines,
            path=warning.path,
            line=warning.line,
            replay_command=f'(cd "$S" && {shlex.join([script, "-none", warning.path])})',
        )
        for warning in _find_new_warnings(base, patched, hunks)
    ]


def _find_new_warnings(
    base: list[Diagnostic], patched: list[Diagnostic], hunks: Sequence[Hunk]
) -> list[Diagnostic]:
    """Pair warnings by their text, which names the documented symbol, wherever it has moved."""
    added_lines = {
        (hunk.path, line_number) for hunk in hunks for line_number, _ in hunk.get_changed_lines("+")
    }
    unmatched_base = list(base)
    # Among equal warnings, the one on an added line is reported.
    unmatched = sorted(patched, key=lambda each: (each.path, each.line) in added_lines)
    renames = _find_renamed_identifiers(hunks)

    def undo_renames(key: str) -> str:
        return re.sub(r"\w+", lambda word: renames.get(word[0], word[0]), key)

    def is_in_same_file(old: Diagnostic, new: Diagnostic) -> bool:
        return (old.key, old.path) == (new.key, new.path)

    def is_moved_or_renamed(old: Diagnostic, new: Diagnostic) -> bool:
        return old.key in (new.key, undo_renames(new.key))

    for is_match in (is_in_same_file, is_moved_or_renamed):
        for new in list(unmatched):
            if old := next((old for old in unmatched_base if is_match(old, new)), None):
                unmatched_base.remove(old)
                unmatched.remove(new)
    return unmatched


def _find_renamed_identifiers(hunks: Sequence[Hunk]) -> dict[str, str]:
    """The old name of each identifier that is the only changed word of a line."""
    renames: dict[str, str] = {}
    for hunk in hunks:
        removed, added = (
            [re.findall(r"\w+", text) for _, text in hunk.get_changed_lines(sign)] for sign in "-+"
        )
        for old_words, new_words in zip(removed, added, strict=False):
            pairs = {
                (new, old) for old, new in zip(old_words, new_words, strict=False) if old != new
            }
            if len(old_words) == len(new_words) and len(pairs) == 1:
                renames.update(pairs)
    return renames


class _KernelDocRunner:
    def __init__(
        self, builder: Builder, configuration: BuildConfiguration, source: Source, script: str
    ) -> None:
        """`script` is the path of kernel-doc in `source`."""
        self._builder, self._configuration = builder, configuration
        self._source, self._script = source, script
        changes = {
            path: entry
            for path, entry in source.entries.items()
            if _IMPLEMENTATION_FILE.match(path)
        }
        self._key = "kernel-doc", _CACHE_FORMAT_VERSION, source.snapshot, script, changes

    def check_file(self, source: Source, path: str) -> list[Diagnostic]:
        text = self._builder.source_store.read_text(source, path)
        if "/**" not in text:
            return []
        output = self._builder.cache.get_or_compute(
            "kernel-doc", (self._key, text), str, lambda: self._run_script(text)
        )
        warnings = []
        for match in _DIAGNOSTIC.finditer(output):
            perl_line, python_line, description = match.groups()
            line_number = int(perl_line or python_line)
            message = match[0].replace(_INPUT_NAME, path, 1)[:500]
            key = _LINE_REFERENCE.sub("", description)
            warnings.append(Diagnostic(key, message, (message,), path, line_number))
        return warnings

    def _run_script(self, text: str) -> str:
        """kernel-doc's output for a file with the contents `text`."""
        if self._configuration.sandboxed:
            require_sandbox()
        with self._builder.cache.create_scratch_directory() as directory:
            (directory / _INPUT_NAME).write_text(text, encoding="utf-8")
            sandbox = self._builder.create_sandbox(self._configuration, self._source, directory)
            command = [f"{sandbox.source_mount_point}/{self._script}", "-none", _INPUT_NAME]
            with self._builder.job_server.acquire_slot():
                completed = process.run_command(
                    sandbox.wrap_command(command), check=False, timeout=_TIMEOUT_SECONDS
                )
        # The script also exits with a non-zero status for a comment that it cannot parse.
        if completed.status and not _DIAGNOSTIC.search(completed.stderr):
            raise HostError(
                f"{self._script} failed with status {completed.status}: {completed.stderr[-500:]}"
            )
        return completed.stderr
