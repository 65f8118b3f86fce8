"""Reads a tree's version from its Makefile, and refuses one that is too old."""

import re

from kxlab.errors import InputError

MIN_VERSION = (6, 1)


def parse_kernel_version(makefile_text: str) -> str:
    fields: dict[str, str] = dict(re.findall(r"(?m)^([A-Z]+) *= *(\S*)", makefile_text[:500]))
    version = ".".join(fields.get(name, "0") for name in ("VERSION", "PATCHLEVEL", "SUBLEVEL"))
    return version + fields.get("EXTRAVERSION", "")


def require_supported_version(makefile_text: str, label: str) -> None:
    """Raise InputError if the Makefile of the tree `label` states a version below MIN_VERSION."""
    version = parse_kernel_version(makefile_text)
    match = re.match(r"([1-9]\d*)\.(\d+)", version)
    if match and (int(match[1]), int(match[2])) < MIN_VERSION:
        minimum = ".".join(map(str, MIN_VERSION))
        raise InputError(
            f"{label} is Linux {version}, and kxlab needs {minimum} or later",
            f"kxlab reads the list of objects in vmlinux.a, which came in Linux {minimum}.",
        )
