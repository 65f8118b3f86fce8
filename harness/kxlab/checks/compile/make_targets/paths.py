"""Classifies a source file by its path."""

import re
from posixpath import normpath

DEVICE_TREE = re.compile(r"arch/[^/]+/boot/dts/(.+\.(dts[io]?|h)|(.+/)?Makefile)")
DEVICE_TREE_BINDING = re.compile(r"include/dt-bindings/.+\.h")
UAPI_HEADER = re.compile(r"(?:arch/[^/]+/)?include/uapi/(.+)\.h")
# kbuild descends into these directories on some architectures only.
SEPARATE_IMAGE = re.compile(r"arch/[^/]+/(.+/)?(\w*vdso\w*|purgatory)/.+\.[chS]")
MAKEFILE = re.compile(r"(.+/)?(Makefile[^/]*|Kbuild|Build|[^/]+\.mk)")
COMPILER_INPUT = re.compile(r".+\.([chSly]|cc|cpp|dts[io]?)")
GENERATOR_INPUT = re.compile(
    r".+\.(asm|awk|ld|lds|rs|tbl)|.+/pmu-events/.+\.json|.+-opcode-map\.txt"
)

# boot/startup and libfdt are also linked into the kernel.
_STANDALONE_CODE = re.compile(
    r"""arch/[^/]+/(boot(?!/startup/)|realmode/rm)/(.+\.[chS]|(.+/)?Makefile)
    | arch/[^/]+/tools/.+\.[ch]
    | scripts/(?!dtc/libfdt/).+\.([chly]|cc)
    | .+\.lds\.S""",
    re.VERBOSE,
)


def is_handled(path: str) -> bool:
    """Whether `path` has no kernel object and no user among the kernel's objects."""
    return path.startswith("tools/") or bool(
        DEVICE_TREE.fullmatch(path) or _STANDALONE_CODE.fullmatch(path)
    )


def resolve_dtc_prefix(path: str) -> str:
    """Normalize `path`, and resolve the symbolic links in dtc's include directory."""
    path = path.replace("scripts/dtc/include-prefixes/dt-bindings/", "include/dt-bindings/")
    return normpath(re.sub(r"^scripts/dtc/include-prefixes/(\w+)", r"arch/\1/boot/dts", path))
