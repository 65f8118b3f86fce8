"""Which files an #include directive can name, without a config or the Makefiles' -I options."""

import re
from collections.abc import Callable, Collection
from posixpath import basename, commonpath, normpath

# Directories that are also compiled with another architecture's headers.
_SHARED_DIRECTORIES = frozendict(
    {
        "arch/um/": ("um", "x86"),
        "arch/x86/um/": ("um", "x86"),
        "arch/arm/xen/": ("arm", "arm64"),
    }
)
_ARCH_DIRECTORY = re.compile(r"arch/([^/]+)/")
_RELATIVE_PREFIX = re.compile(r"^(\.\./)+")


def get_arch_directory(path: str) -> str:
    """The name of the directory below arch/ that contains `path`. Empty for common code."""
    match = _ARCH_DIRECTORY.match(path)
    return match[1] if match else ""


def list_compiling_arches(path: str) -> tuple[str, ...]:
    """The directories below arch/ whose builds can compile `path`. Empty for common code."""
    if not (arch := get_arch_directory(path)):
        return ()
    for directory, arches in _SHARED_DIRECTORIES.items():
        if path.startswith(directory):
            return arches
    return (arch,)


class IncludeResolver:
    """An operand is the file name of a directive with its opening delimiter: `<linux/mm.h`."""

    def __init__(
        self, list_paths: Callable[[str], Collection[str]], arches: Collection[str]
    ) -> None:
        """`list_paths` returns the tree's files with a given base name."""
        self._list_paths, self._arches = list_paths, arches
        self._standard_paths: dict[tuple[str, tuple[str, ...]], frozenset[str]] = {}

    def resolve_operand(self, operand: str, directory: str, *, exhaustive: bool) -> Collection[str]:
        """The files that `operand` can name in a file of `directory`, which ends with a slash.

        A file outside the standard include directories is matched by suffix. With `exhaustive`,
        all such matches are returned, and otherwise those nearest to `directory`.
        """
        name = operand[1:]
        paths = self._list_paths(basename(name))
        if operand.startswith('"') and (relative_path := normpath(directory + name)) in paths:
            return (relative_path,)
        key = (name, list_compiling_arches(directory))
        if key not in self._standard_paths:
            self._standard_paths[key] = self._search_standard_directories(*key)
        if standard_paths := self._standard_paths[key]:
            return standard_paths
        suffix = "/" + _RELATIVE_PREFIX.sub("", normpath(name))
        matches = [path for path in paths if f"/{path}".endswith(suffix)]
        if exhaustive:
            return matches
        return _select_nearest_paths(matches, directory)

    def resolve_common_operand(self, operand: str) -> str | None:
        """The file that `operand` names in every directory and architecture, if there is one."""
        name = operand[1:]
        if operand.startswith('"') or name.startswith(("asm/", "uapi/asm/")):
            return None
        paths = self._search_standard_directories(name, ())
        if len(paths) != 1:
            return None
        [path] = paths
        return None if get_arch_directory(path) else path

    def _search_standard_directories(self, name: str, arches: tuple[str, ...]) -> frozenset[str]:
        """The matches of `name` in kbuild's LINUXINCLUDE for `arches`, or for all if empty."""
        paths = self._list_paths(basename(name))

        def find_first_match(*candidates: str) -> list[str]:
            return [path for path in map(normpath, candidates) if path in paths][:1]

        common_matches = find_first_match(f"include/{name}", f"include/uapi/{name}")
        wrapped_matches = []
        if name.startswith(("asm/", "uapi/asm/")):
            # kbuild generates a wrapper of the asm-generic header for an architecture without one.
            generic_name = f"asm-generic/{name.partition('asm/')[2]}"
            wrapped_matches = find_first_match(
                f"include/{generic_name}", f"include/uapi/{generic_name}"
            )
        matches = set() if arches or self._arches else {*common_matches, *wrapped_matches}
        for arch in arches or self._arches:
            if arch_matches := find_first_match(f"arch/{arch}/include/{name}"):
                matches.update(arch_matches)
            else:
                uapi_matches = find_first_match(f"arch/{arch}/include/uapi/{name}")
                matches.update(common_matches, wrapped_matches, uapi_matches)
        return frozenset(matches)


def _select_nearest_paths(paths: list[str], directory: str) -> list[str]:
    """Those of `paths` that share the most leading directories with `directory`."""
    arches = list_compiling_arches(directory)
    # No -I option names a subdirectory of include/: <string.h> is the C library's.
    prefix_lengths = {
        path: len(commonpath([path, directory]))
        for path in paths
        if not path.startswith("include/")
        and (not arches or get_arch_directory(path) in ("", *arches))
    }
    max_length = max(prefix_lengths.values(), default=0)
    return [path for path, length in prefix_lengths.items() if length == max_length]
