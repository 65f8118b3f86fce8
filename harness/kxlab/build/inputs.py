"""Finds the inputs of a finished build, from the .cmd file that kbuild writes for each output."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from posixpath import basename, dirname, normpath

from kxlab import process
from kxlab.config.architecture import Arch
from kxlab.errors import HostError
from kxlab.model.language import Language, detect_language

DependentOutputs = dict[str, set[str]]  # for each source path, the outputs that depend on it

# With these, the output has a line for each directive too.
PREPROCESS_OPTIONS = "-w -E -dD -dI"
_LINE_MARKER = re.compile(r'^# (\d+) "(.*)".*\n', re.MULTILINE)

# Comments, conditionals and assignments, except commands and lists of generated files.
_NON_RULE_LINE = re.compile(
    r"\s*(#|$|(ifn?def|ifn?eq|else|endif)\b)"
    r"|\s*(?!always|cmd_|extra-|targets|generated-|hostprogs|userprogs)[\w$()/.-]+\s*[:+?]?="
)


def find_dependents(
    output_directory: Path, source_root: str, paths: Collection[str]
) -> DependentOutputs:
    """The outputs that depend on each of `paths`. `source_root` is the tree's path in the build."""
    return {
        path: outputs
        for path, outputs in find_dependents_by_basename(
            output_directory, source_root, paths
        ).items()
        if path in paths
    }


def find_dependents_by_basename(
    output_directory: Path, source_root: str, paths: Collection[str]
) -> DependentOutputs:
    """The dependents of every file, in any directory, with the same basename as one of `paths`."""
    names = {basename(path) for path in paths}
    if not names:
        return {}
    command = ["grep", "-raFZ", "--include=.*.cmd", "-f", "-", "."]
    patterns = os.fsencode("\n".join(f"/{name}" for name in names))
    completed = process.run_command(
        command, cwd=output_directory, input_bytes=patterns, check=False
    )
    if completed.status > 1:
        raise HostError(
            f"cannot list the inputs of the build in {output_directory}", completed.stderr
        )
    rows = completed.text.split("\n")[:-1]
    # Paths under tools/ are relative to the tool's directory, not to the source root.
    path_pattern = re.compile(
        rf"{re.escape(source_root)}/([^\s;'\"]+)|(?<!\S)([\w./-]+\.[ch])(?!\S)"
    )
    dependents: DependentOutputs = defaultdict(set)
    for row in rows:
        file, _, line = row.partition("\0")
        output_path = normpath(f"{dirname(file)}/{basename(file)[1:-4]}")
        for source_path, relative_path in path_pattern.findall(line):
            if basename(source_path) in names:
                dependents[normpath(source_path)].add(output_path)
            elif basename(relative_path) in names and output_path.startswith("tools/"):
                tool = "/".join(output_path.split("/")[:2])
                dependents[normpath(f"{tool}/{relative_path}")].add(output_path)
    return dict(dependents)


def find_symlink_aliases(paths: Collection[str], links: dict[str, str]) -> set[str]:
    """The alternative paths of `paths`, through one or two of the symbolic `links`."""

    def resolve_aliases(names: Collection[str]) -> set[str]:
        return {
            link + name[len(target) :]
            for link, target in links.items()
            for name in names
            if name == target or name.startswith(f"{target}/")
        }

    direct = resolve_aliases(paths)
    return direct | resolve_aliases(direct)


def may_affect_build(
    path: str, arch: Arch, links: dict[str, str], dependents: DependentOutputs
) -> bool:
    """Whether a change to `path` could alter the build.

    `dependents` is from `find_dependents_by_basename`.
    """
    language = detect_language(path)
    if path in dependents or path in links:
        return True
    if language is Language.PROSE:
        return False
    arch_prefix = f"arch/{arch.kernel.source}/"
    if any(alias.startswith(arch_prefix) for alias in find_symlink_aliases([path], links)):
        return True
    if path.startswith("arch/") and path.count("/") > 1 and not path.startswith(arch_prefix):
        # Every architecture checks its system calls against x86's table, and a few share Kconfig
        # files or code with another.
        return path.endswith(".tbl") or language is Language.KCONFIG
    if path.startswith("tools/"):
        return not path.startswith(("tools/testing/", "tools/perf/"))
    return language is not Language.C or path.startswith("scripts/")


def may_shadow_header(
    added_path: str, arch: Arch, output_directory: Path, dependents: DependentOutputs
) -> bool:
    """Whether the header `added_path` may shadow one that the build used. make cannot detect it."""
    if not added_path.endswith(".h"):
        return False
    for include_directory in (f"arch/{arch.kernel.source}/include/", "include/"):
        if added_path.startswith(include_directory):
            name = added_path.removeprefix(include_directory).removeprefix("uapi/")
            suffixes = (f"include/{name}", f"include/uapi/{name}", f"asm-generic/{basename(name)}")
            return any(other != added_path and other.endswith(suffixes) for other in dependents)
    if added_path.startswith("arch/") and not added_path.startswith(f"arch/{arch.kernel.source}/"):
        return False
    directory = Path(added_path).parent
    is_directory_built = (output_directory / directory).is_dir() or (
        directory.parent.name and (output_directory / directory.parent).is_dir()
    )
    return bool(is_directory_built) and any(
        other != added_path and basename(other) == basename(added_path) for other in dependents
    )


def may_remove_rules(old_text: str, new_text: str) -> bool:
    """Whether `new_text` may lack a Makefile rule of `old_text`, whose output make would reuse."""

    def split_lines(text: str) -> set[str]:
        return set(text.replace("\\\n", " ").split("\n"))

    return not all(
        _NON_RULE_LINE.match(line) for line in split_lines(old_text) - split_lines(new_text)
    )


def _read_cmd_file(output_directory: Path, output_path: str, max_lines: int | None = None) -> str:
    file = output_directory / dirname(output_path) / f".{basename(output_path)}.cmd"
    if not file.exists():
        return ""
    with file.open(errors="replace") as stream:
        return "".join(islice(stream, max_lines))


def list_c_files(output_directory: Path, source_root: str, output_path: str) -> list[str]:
    """The tree's `.c` files that `output_path` depends on."""
    paths = re.findall(
        rf"{re.escape(source_root)}/(\S+\.c)(?!\S)", _read_cmd_file(output_directory, output_path)
    )
    return sorted(set(map(normpath, paths)))


def _read_saved_command(output_directory: Path, output_path: str) -> str:
    command = _read_cmd_file(output_directory, output_path, max_lines=1).partition(" := ")[2]
    return command.replace("$(pound)", "#").replace("$$", "$")


def is_host_output(output_directory: Path, output_path: str) -> bool:
    """Whether `output_path` may be a host program that the build runs, or part of one."""
    return " -nostdinc " not in _read_saved_command(output_directory, output_path)


def read_compile_command(output_directory: Path, output_path: str) -> str:
    """The shell command that compiled `output_path`, without output options or later commands."""
    command = _read_saved_command(output_directory, output_path)
    match = re.match(rf"(.*?) +-[cS] +-o {re.escape(output_path)} +([^\s;]+)", command)
    return f"{re.sub(r' -Wp,-MM?D,[^ ]+', '', match[1])} {match[2]}" if match else ""


def list_source_files(output_directory: Path, source_root: str, object_path: str = "") -> list[str]:
    """Every C, header and assembly file that the build read, or that `object_path` depends on."""
    cmd_file = f"{dirname(object_path)}/.{basename(object_path)}.cmd" if object_path else ""
    script = 'grep -rohE --include=".*.cmd" -- "$1/[^ ]+[.][chS]( |$)" "./$2" | sort -u'
    paths = process.run_command(
        ["sh", "-c", script, "sh", source_root, cmd_file], cwd=output_directory
    ).text.split()
    return sorted({normpath(path.removeprefix(f"{source_root}/")) for path in paths})


def list_generated_files(output_directory: Path, output_root: str, object_path: str) -> list[str]:
    """The build's outputs that `object_path` depends on. `output_root` is their directory in it."""
    text = _read_cmd_file(output_directory, object_path).replace(f" {output_root}/", " ")
    return re.findall(r"(?m)^(?:source_\S+ := |  )([\w.]\S*)(?: \\)?$", text)


def parse_active_lines(
    preprocessed_text: str, source_root: str, paths: Collection[str]
) -> dict[str, frozenset[int]]:
    """For each of `paths`, the numbers of the lines that left text in the preprocessor's output."""
    parts = _LINE_MARKER.split(preprocessed_text)
    line_numbers: dict[str, set[int]] = {path: set() for path in paths}
    for first_line, file, text in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        if (path := normpath(file.removeprefix(f"{source_root}/"))) in line_numbers:
            lines = enumerate(text.split("\n"), int(first_line))
            line_numbers[path].update(number for number, line in lines if line.strip())
    return {path: frozenset(numbers) for path, numbers in line_numbers.items()}
