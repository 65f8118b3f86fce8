"""Identifies a compiler by everything that it runs, so that cache keys follow a changed one."""

import os
import re
import shlex
import shutil
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from kxlab import process
from kxlab.cache import Cache, compute_digest, compute_sha256

# Updates of the C library do not change a compiler's output, and must not empty the cache.
_C_LIBRARY = re.compile(r"lib(c|m|dl|rt|pthread)\.so")
_MAX_SCRIPT_BYTES = 64 * 1024
# Hashing fewer bytes is faster than reading a cache entry.
_MIN_MEMOIZED_BYTES = 16 * 2**20
# Above the coarsest timestamp resolution, so that a later write changes the file's ctime.
_MIN_MEMOIZED_AGE_SECONDS = 2


@cache
def get_compiler_identity(compiler: Path) -> str:
    """A digest of the commands that `compiler` runs, and of those programs' contents.

    Modification times are left out: a CI runner installs the same packages for each job.
    """
    return compute_digest(
        _print_commands(compiler), hash_programs(list_compiler_programs(compiler))
    )


@cache
def list_compiler_programs(compiler: Path) -> tuple[Path, ...]:
    """`compiler`, the driver behind it if it is a wrapper, and the programs that compile C."""
    names = []
    for line in _print_commands(compiler).splitlines():
        if line.startswith("COLLECT_GCC="):
            names.append(line.removeprefix("COLLECT_GCC="))
        elif line.startswith((" /", ' "', " as ")):
            names.append(shlex.split(line)[0])
    programs = [compiler, *(Path(path) for name in names if (path := shutil.which(name)))]
    # The list grows while it is read, which follows a chain of wrappers.
    for program in programs:
        programs += [path for path in _list_script_programs(program) if path not in programs]
    return tuple(dict.fromkeys(programs))


def hash_programs(programs: Iterable[Path]) -> list[str]:
    """The content hashes of `programs` and of the shared libraries that they load."""
    files = [program.resolve() for program in programs]
    listing = process.run_command(["ldd", *files], check=False).text
    for name, path in re.findall(r"(?m)^\s+(\S+) => (/\S+)", listing):
        if not _C_LIBRARY.match(name):
            files.append(Path(path).resolve())
    return _hash_files(sorted(set(files)))


def _hash_files(paths: list[Path]) -> list[str]:
    """The distinct hashes of `paths`, sorted. Those of large files are memoised on disk."""

    def compute_hashes() -> list[str]:
        return sorted(set(map(compute_sha256, paths)))

    stats = [path.stat() for path in paths]
    total_bytes = sum(stat.st_size for stat in stats)
    age_seconds = time.time() - max((stat.st_ctime for stat in stats), default=0)
    if total_bytes < _MIN_MEMOIZED_BYTES or age_seconds < _MIN_MEMOIZED_AGE_SECONDS:
        return compute_hashes()
    # An installer can preserve a file's size, mtime and inode, but not its ctime.
    key_parts = [
        (os.fsencode(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
        for path, stat in zip(paths, stats, strict=True)
    ]
    with Cache() as host_cache:
        return host_cache.get_or_compute("program-hashes", key_parts, list[str], compute_hashes)


@cache
def _print_commands(compiler: Path) -> str:
    """The driver's dry run, which includes the options that wrappers and config files add."""
    command: process.Argv = [compiler, "-###", "-pipe", "-c", "-xc", os.devnull, "-o", os.devnull]
    return process.run_command(
        command, cwd=Path("/"), env={"CCACHE_DISABLE": "1"}, check=False
    ).stderr


def _list_script_programs(program: Path) -> list[Path]:
    """The executables that `program` names by absolute path, if it is a script."""
    with program.open("rb") as file:
        text = file.read(_MAX_SCRIPT_BYTES)
    if not text.startswith(b"#!"):
        return []
    body = os.fsdecode(text).partition("\n")[2]
    paths = map(Path, re.findall(r"(?<![\w$}./-])/[\w./+-]+", body))
    return [path for path in paths if path.is_file() and os.access(path, os.R_OK | os.X_OK)]
