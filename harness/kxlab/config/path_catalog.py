"""The names of the paths that the bench check counts. rootfs/guest/paths/ defines them."""

import re
from functools import cache

from kxlab.config.architecture import ROOTFS_DIRECTORY

# Each task that is created after this path has an audit context.
_LAST_PATH = "syscall-audit"


@cache
def list_path_names() -> tuple[str, ...]:
    """The names, in the order in which a guest runs them."""
    files = sorted((ROOTFS_DIRECTORY / "guest" / "paths").glob("*.c"))
    text = "".join(file.read_text() for file in files)
    names = re.findall(r'(?m)^PATH\(\w+, "([\w-]+)"\)', text)
    return tuple(sorted(names, key=lambda name: name == _LAST_PATH))
