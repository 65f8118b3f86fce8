"""Writes output directories, and removes or overwrites only files that kxlab wrote there.

The manifest has the path and checksum of each such file. A file is recorded before it is renamed
to its path, so a killed run leaves none that the next run must refuse.
"""

import errno
import fcntl
import io
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from urllib.parse import quote, unquote

import msgspec

from kxlab.cache import compute_sha256, create_marked_directory, is_marked_directory, walk_directory
from kxlab.errors import HostError, InputError

MANIFEST_NAME = ".kxlab-files"
RESULT_NAME = "result.json"

_MANIFEST_HEADER = "# kxlab wrote these files, and replaces them if they are unchanged.\n"
_TEMPORARY_NAME = re.compile(r"\.kxlab-[0-9a-f]{16}\.tmp")
# What --each-patch and blame add to a target's id for the logs of one revision.
_REVISION_LABEL = re.compile(r"-(patch\d+(-and-before)?|[0-9a-f]{12})(?=-|$)")
# 0.1.0 wrote no manifest, and these are the paths of its logs.
_UNRECORDED_LOG = re.compile(
    r"[^/]+-[^/]+-[^/]+/((base|patched)(-[^/]+\.log|(-[^/]+)?\.config)|worker\.txt)"
)
# A report from 0.1.0, or from a shell redirection, is recognised by its first bytes.
_REPORT_SIGNATURE = re.compile(
    rb"## kxlab `?(PASS|FAIL|UNJUDGED|PROVISIONAL)\b"
    rb"|\s*<!doctype html>.*<title>kxlab (PASS|FAIL|UNJUDGED|PROVISIONAL)\b"
    rb"|(<\?xml[^>]*>\s*)?<testsuites name=\"kxlab\"",
    re.DOTALL,
)
# The gate of 0.1.0 wrote a commit id to this file.
_PULL_REQUEST_NAME = re.compile(r"pull-request-\d+")
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
# These mean that --out names the wrong path. Any other error is the host's.
_BAD_PATH_ERRNOS = (
    errno.EACCES,
    errno.EEXIST,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EPERM,
    errno.EROFS,
)


class _ResultSignature(msgspec.Struct):
    """The fields that a result.json of any schema has."""

    schema: int
    kxlab: str
    verdict: str
    targets: list[msgspec.Raw]


def create_directory(directory: Path) -> None:
    """Create an output directory, unless it exists."""
    with _translate_errors(directory):
        if not directory.exists():
            create_marked_directory(directory)
            _append_records(directory, [])


def lock_directory(directory: Path) -> None:
    """Refuse `directory` to other commands until this process exits."""
    with _translate_errors(directory):
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise InputError(
                f"another kxlab command is writing to {directory}",
                "Wait for it, or give another --out.",
            ) from None


def remove_verdict(directory: Path) -> None:
    """Remove an earlier result and its reports. Raises InputError for a foreign result.json.

    Logs stay until their target runs again, because --config may name a config among them.
    """
    with _translate_errors(directory):
        if not directory.exists():
            return
        records = _read_records(directory)
        is_older_output = not records and _is_output_without_manifest(directory)
        for path in sorted(directory.iterdir(), key=lambda path: path.name != RESULT_NAME):
            if _is_verdict_file(directory, path, records):
                path.unlink()
        if is_older_output:
            _append_records(directory, _describe_unrecorded_logs(directory))
        elif records:
            _compact_manifest(directory, records)
    check_replaceable(directory, [RESULT_NAME])


def check_targets(directory: Path, target_ids: Collection[str]) -> None:
    """Raise InputError unless the log directories of these targets can be replaced."""
    with _translate_errors(directory):
        names = [
            name
            for name in os.listdir(directory)
            if name in target_ids or _strip_revision_label(name).intersection(target_ids)
        ]
    check_replaceable(directory, names)


def check_replaceable(directory: Path, names: Iterable[str]) -> None:
    """Raise InputError if one of `names` is, or contains, a file that kxlab did not write."""
    with _translate_errors(directory):
        records = _read_records(directory)
        for name in names:
            for path in _list_files(directory / name):
                if not _is_recorded(directory, path, records):
                    raise _create_conflict_error(path)


def remove_logs(directory: Path, name: str) -> None:
    """Remove the log directory `name`. Raises InputError if it has a foreign file."""
    if not os.path.lexists(directory / name):
        return
    check_replaceable(directory, [name])
    with _translate_errors(directory / name):
        paths = _list_files(directory / name)
        for path in paths:
            path.unlink()
    if paths:
        with suppress(OSError):
            (directory / name).rmdir()


def write_file(directory: Path, relative_path: str, data: bytes) -> None:
    """Write and record a file, atomically."""
    _write_stream(directory, relative_path, io.BytesIO(data))


def copy_file(directory: Path, relative_path: str, source: Path) -> None:
    """As `write_file`, with the contents of `source`."""
    with source.open("rb") as stream:
        _write_stream(directory, relative_path, stream)


def copy_logs(directory: Path, name: str, source_directory: Path) -> None:
    """Copy the regular files below `source_directory` to the log directory `name`."""
    for item in walk_directory(source_directory):
        if item.is_file(follow_symlinks=False):
            source = Path(item.path)
            copy_file(directory, f"{name}/{source.relative_to(source_directory)}", source)


def record_report(path: Path) -> None:
    """If `path` is in an output directory, have the next run remove it with the result."""
    directory = path.parent
    if _is_regular_file(path) and _is_regular_file(directory / MANIFEST_NAME):
        with _translate_errors(directory):
            _append_records(directory, [_describe_file(path.name, path)])


def _write_stream(directory: Path, relative_path: str, stream: IO[bytes]) -> None:
    path = directory / relative_path
    with _translate_errors(path):
        for parent in Path(relative_path).parents[:-1]:
            if (directory / parent).is_symlink():
                raise _create_conflict_error(directory / parent)
        if os.path.lexists(path):
            check_replaceable(directory, [relative_path])
        path.parent.mkdir(parents=True, exist_ok=True)
        with _create_temporary_file(directory, stream) as temporary_path:
            _append_records(directory, [_describe_file(relative_path, temporary_path)])
            temporary_path.replace(path)


@contextmanager
def _create_temporary_file(directory: Path, stream: IO[bytes]) -> Iterator[Path]:
    path = directory / f".kxlab-{os.urandom(8).hex()}.tmp"
    try:
        with path.open("xb") as file:
            shutil.copyfileobj(stream, file)
        yield path
    finally:
        path.unlink(missing_ok=True)


def _strip_revision_label(name: str) -> set[str]:
    """Each target id of which `name` may be a revision's log directory."""
    return {name[: label.start()] + name[label.end() :] for label in _REVISION_LABEL.finditer(name)}


def _list_files(path: Path) -> list[Path]:
    """Everything but directories at or below `path`. Symbolic links are not followed."""
    if path.is_dir(follow_symlinks=False):
        return [
            Path(item.path)
            for item in walk_directory(path)
            if not item.is_dir(follow_symlinks=False)
        ]
    return [path] if os.path.lexists(path) else []


def _is_regular_file(path: Path) -> bool:
    return path.is_file(follow_symlinks=False)


def _is_verdict_file(directory: Path, path: Path, records: Collection[str]) -> bool:
    if not _is_regular_file(path):
        return False
    if _TEMPORARY_NAME.fullmatch(path.name) or _is_recorded(directory, path, records):
        return True
    if path.stem == "report":
        with path.open("rb") as file:
            return bool(_REPORT_SIGNATURE.match(file.read(1024)))
    if _PULL_REQUEST_NAME.fullmatch(path.name):
        return bool(re.fullmatch(rb"[0-9a-f]{40,64}\n", path.read_bytes()))
    return path.name == RESULT_NAME and _is_result(path)


def _is_result(path: Path) -> bool:
    if not _is_regular_file(path):
        return False
    try:
        msgspec.json.decode(path.read_bytes(), type=_ResultSignature)
    except msgspec.DecodeError, UnicodeError, RecursionError:
        return False
    return True


def _is_output_without_manifest(directory: Path) -> bool:
    if (directory / MANIFEST_NAME).exists():
        return False
    return is_marked_directory(directory) or _is_result(directory / RESULT_NAME)


def _describe_unrecorded_logs(directory: Path) -> list[str]:
    paths = {str(path.relative_to(directory)): path for path in directory.glob("*/*")}
    return [
        _describe_file(relative_path, path)
        for relative_path, path in paths.items()
        if _UNRECORDED_LOG.fullmatch(relative_path) and _is_regular_file(path)
    ]


def _describe_file(relative_path: str, path: Path) -> str:
    """The manifest's line for the contents of `path` at `relative_path`."""
    return f"{quote(os.fsencode(relative_path))} {compute_sha256(path)}"


def _is_recorded(directory: Path, path: Path, records: Collection[str]) -> bool:
    relative_path = str(path.relative_to(directory))
    # The user's files can be large or unreadable, so only a recorded path is opened.
    prefix = f"{quote(os.fsencode(relative_path))} "
    if not (_is_regular_file(path) and any(record.startswith(prefix) for record in records)):
        return False
    return _describe_file(relative_path, path) in records


def _read_records(directory: Path) -> set[str]:
    path = directory / MANIFEST_NAME
    if not os.path.lexists(path):
        return set()
    if not _is_regular_file(path):
        raise _create_conflict_error(path)
    text = path.read_text(errors="replace")
    # A full disk leaves it empty.
    if text and not text.startswith(_MANIFEST_HEADER):
        raise _create_conflict_error(path)
    return set(text.removeprefix(_MANIFEST_HEADER).splitlines())


def _append_records(directory: Path, records: Iterable[str]) -> None:
    with (directory / MANIFEST_NAME).open("a") as file:
        header = "" if file.tell() else _MANIFEST_HEADER
        file.write(header + "".join(f"{record}\n" for record in records))


def _compact_manifest(directory: Path, records: Iterable[str]) -> None:
    """Drop duplicate records, and those of files that no longer exist."""
    lines = [_MANIFEST_HEADER]
    for record in sorted(records):
        relative_path = unquote(record.partition(" ")[0], errors="surrogateescape")
        if os.path.isfile(directory / relative_path):
            lines.append(f"{record}\n")
    with _create_temporary_file(directory, io.BytesIO("".join(lines).encode())) as path:
        path.replace(directory / MANIFEST_NAME)


def _create_conflict_error(path: Path) -> InputError:
    return InputError(
        f"refusing to replace {path}: kxlab did not write it, or it has changed since",
        "Move it, or give another --out.",
    )


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot write to {path}: {error.strerror}"
        if error.errno in _DISK_FULL_ERRNOS:
            raise HostError(message, "Free space on that disk, or give another --out.") from error
        if error.errno in _BAD_PATH_ERRNOS:
            raise InputError(message) from error
        raise HostError(message) from error
