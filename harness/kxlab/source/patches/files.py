"""Lists the patch files of a directory, and reads them within the size and count limits."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from pathlib import Path

from kxlab.errors import InputError, create_read_error
from kxlab.model.base import Record

MAX_BYTES = 64 * 2**20
MAX_MAILS = 5000
MAX_PATCHES = 1000

PATCH_FILE = re.compile(r"\.(patch|diff|eml|mbox|mbx|cover)(\.(gz|xz|bz2))?$", re.I)
_NUMBERED_FILE = re.compile(r"(v\d+-)?\d{4}-[^~]*(?<!\.orig)(?<!\.rej)(?<!\.bak)", re.I)
_QUILT_ENTRY = re.compile(r"(?P<file>[^\s\0]+)(?P<options>(\s+(-R|-R?p\s*(?P<strip>\d)))*)")


class Document(Record, frozen=True):
    """One plain diff, mail or mailbox."""

    name: str
    data: bytes


class QuiltEntry(Record, frozen=True):
    file: Path
    strip_level: int | None  # its -p option
    reverse: bool  # its -R option


def check_count(count: int, limit: int, unit_name: str) -> None:
    if count > limit:
        raise _create_limit_error(f"{limit} {unit_name}")


def _create_limit_error(limit: str) -> InputError:
    return InputError(
        f"the patch input is over the limit of {limit}",
        "Test a change that large as a git range, with --base and --head.",
    )


class DocumentReader:
    """Reads documents, and counts them all against one size limit."""

    def __init__(self) -> None:
        self._remaining_bytes = MAX_BYTES

    def read_file(self, path: Path) -> Document:
        name = os.fsencode(path).decode(errors="replace")
        try:
            with path.open("rb") as stream:
                return self.decode_document(name, stream.read(self._remaining_bytes + 1))
        except OSError as error:
            raise create_read_error(path, error) from error

    def read_stdin(self) -> Document:
        return self.decode_document(
            "standard input", sys.stdin.buffer.read(self._remaining_bytes + 1)
        )

    def decode_document(self, name: str, data: bytes) -> Document:
        try:
            if len(data) <= self._remaining_bytes:
                data = _decompress_data(data, self._remaining_bytes + 1)
            self._remaining_bytes -= len(data)
            if self._remaining_bytes < 0:
                raise _create_limit_error(f"{MAX_BYTES // 2**20} MiB, uncompressed")
            # PowerShell's `git diff > FILE` writes UTF-16.
            if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                data = data.decode("utf-16").encode()
        except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
            raise InputError(f"{name} is damaged: {error}", "Get the file again.") from error
        if b"\n" not in data:
            data = data.replace(b"\r", b"\n")
        return Document(name, data.removeprefix(codecs.BOM_UTF8))


def _decompress_data(data: bytes, limit: int) -> bytes:
    if data.startswith(b"\x1f\x8b"):
        return gzip.open(io.BytesIO(data)).read(limit)
    if data.startswith(b"\xfd7zXZ"):
        return lzma.open(io.BytesIO(data)).read(limit)
    if re.match(rb"BZh\d1AY&SY", data):
        return bz2.open(io.BytesIO(data)).read(limit)
    return data


def list_patch_files(directory: Path) -> list[Path]:
    """The mails of a Maildir, or else the patch files in `directory`, in natural sort order."""
    maildirs = [
        subdirectory
        for subdirectory in (directory / "cur", directory / "new")
        if subdirectory.is_dir()
    ]
    try:
        patch_files = [
            file
            for subdirectory in maildirs or [directory]
            for file in subdirectory.iterdir()
            if not file.name.startswith(".")
            and (maildirs or PATCH_FILE.search(file.name) or _NUMBERED_FILE.fullmatch(file.name))
        ]
    except OSError as error:
        raise InputError(f"cannot read {directory}: {error.strerror}") from error
    if not patch_files:
        raise InputError(
            f"{directory} contains no patch",
            "A directory needs *.patch or *.diff files, a quilt `series` file, "
            "or a Maildir's mails.",
        )
    check_count(len(patch_files), MAX_MAILS, "files")
    return sorted(
        patch_files, key=lambda file: re.sub(r"\d+", lambda match: match[0].zfill(20), file.name)
    )


def find_quilt_series(path: Path) -> Path | None:
    """The quilt series file that `path` is or contains."""
    for file in (path, path / "series", path / "patches" / "series"):
        if file.name == "series" and os.path.isfile(file):
            return file
    return None


def read_quilt_entries(series_file: Path, reader: DocumentReader) -> list[QuiltEntry]:
    entries = []
    for line_number, line in enumerate(
        os.fsdecode(reader.read_file(series_file).data).splitlines(), 1
    ):
        text = re.sub(r"(^|\s)#.*", "", line).strip()
        if not text:
            continue
        entry = _QUILT_ENTRY.fullmatch(text)
        if entry is None:
            raise InputError(
                f"{series_file}, line {line_number}: cannot use {text[:100]!r}",
                "A line is a file name, optionally followed by -pN and -R.",
            )
        strip_level = int(entry["strip"]) if entry["strip"] else None
        entries.append(
            QuiltEntry(series_file.parent / entry["file"], strip_level, "-R" in entry["options"])
        )
        check_count(len(entries), MAX_PATCHES, "patches")
    if not entries:
        raise InputError(f"{series_file} lists no patch")
    return entries
