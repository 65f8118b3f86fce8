"""--test: the user's C files and scripts."""

import re

from kxlab.config.architecture import Arch
from kxlab.errors import InputError
from kxlab.user_text import normalize_source
from kxlab.workloads.options import JobOptions

_INTERPRETER = re.compile(rb"#![ \t]*(?:/usr/bin/env[ \t]+)?(\S+)")
_BUSYBOX_INTERPRETERS = (b"sh", b"ash", b"awk")


def is_c_file(name: str) -> bool:
    return name.lower().endswith(".c")


def get_label(name: str) -> str:
    """`name` as a file name and a KTAP test name."""
    return re.sub(r"[^A-Za-z0-9._+-]", "_", name)[-100:]


def normalize_script(name: str, data: bytes) -> bytes:
    text = normalize_source(data).lstrip(b"\n")
    if name.lower().endswith(".sh") and not text.startswith(b"#!"):
        return b"#!/bin/sh\n" + text
    return text


def validate_tests(options: JobOptions, arch: Arch) -> None:
    if len(set(map(get_label, options.tests))) < len(options.tests):
        raise InputError("two --test files have names that differ only in special characters")
    uses_busybox = options.root.name in ("builtin", "busybox") and not options.uses_virtme(arch)
    for name, data in options.tests.items():
        if not data.strip() or b"\0" in data:
            problem = "is not UTF-8 text" if data.strip() else "is empty"
            raise InputError(f"{name} {problem}", "--test takes a C file or a script.")
        if is_c_file(name):
            continue
        if not (shebang := _INTERPRETER.match(normalize_script(name, data))):
            raise InputError(
                f"{name} is neither a C file nor a script",
                "Name it .c or .sh, or start it with #!.",
            )
        if uses_busybox and shebang[1].rpartition(b"/")[2] not in _BUSYBOX_INTERPRETERS:
            raise InputError(
                f"{name} needs {shebang[1].decode(errors='replace')}, which BusyBox's root lacks",
                "Use #!/bin/sh, or --rootfs debian.",
            )
