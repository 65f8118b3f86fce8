"""The files that searches cover: the .c, .h and .S files that can be part of a kernel."""

import re
from collections.abc import Iterable

from kxlab import process
from kxlab.errors import HostError
from kxlab.source.store import LINK, Source, SourceStore

_SUFFIXES = (".c", ".h", ".S")
_EXCLUDED_DIRECTORIES = ("tools/", "scripts/", "Documentation/")
_GREP_ERROR_STATUS = 2

IDENTIFIER = re.compile(r"\b[A-Za-z_]\w*", re.ASCII)


def is_kernel_file(path: str) -> bool:
    return path.endswith(_SUFFIXES) and not path.startswith(_EXCLUDED_DIRECTORIES)


def read_changed_files(source: Source) -> dict[str, str]:
    """The text of each regular kernel file of `source` that differs from its snapshot."""
    return {
        path: file.data.decode(errors="replace")
        for path, file in source.changes.items()
        if file and file.mode != LINK and is_kernel_file(path)
    }


def grep_snapshot(
    source_store: SourceStore, snapshot: str, options: Iterable[str], patterns: Iterable[str]
) -> str:
    """The output of grep for the kernel files of `snapshot`. A NUL follows each file name."""
    source_root = source_store.get_view(Source(snapshot, snapshot))
    operands = [
        entry.name
        for entry in source_root.iterdir()
        if not entry.is_symlink() and f"{entry.name}/" not in _EXCLUDED_DIRECTORIES
    ]
    if not operands:
        return ""
    include_options = [f"--include=*{suffix}" for suffix in _SUFFIXES]
    completed = process.run_command(
        ["grep", "-rHZa", *options, *include_options, "--file=-", "--", *operands],
        cwd=source_root,
        input_bytes="\n".join(patterns).encode(),
        check=False,
    )
    if completed.status >= _GREP_ERROR_STATUS:
        raise HostError(f"grep failed in {source_root}: {completed.stderr[-2000:]}")
    return completed.text
