"""Reads a user's files, and decodes their text: UTF-8, with or without a byte-order mark."""

from pathlib import Path

from kxlab.errors import InputError, create_read_error

_ENCODING = "utf-8-sig"


def decode_user_text(data: bytes, errors: str = "strict") -> str:
    """`errors` is as for `bytes.decode`. Line endings are unchanged."""
    return data.decode(_ENCODING, errors)


def normalize_source(data: bytes) -> bytes:
    """A program's source in any encoding, without a byte-order mark and with LF line endings."""
    text = decode_user_text(data, "surrogateescape").replace("\r\n", "\n")
    return text.encode(errors="surrogateescape")


def read_user_text(path: Path) -> str:
    """The contents of `path`, with line endings translated to LF."""
    return path.read_text(_ENCODING)


def read_user_file(path: Path | str, max_bytes: int) -> bytes:
    """The contents of `path`. Raises InputError if it is unreadable or exceeds `max_bytes`."""
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise create_read_error(path, error) from error
    if len(data) > max_bytes:
        raise InputError(f"{path} is larger than {max_bytes >> 20} MiB")
    return data
