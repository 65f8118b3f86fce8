"""The condition under which kbuild compiles a file, derived from the text of the Makefiles."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from pathlib import PurePosixPath
from posixpath import normpath

from kxlab.config.architecture import Arch, find_arches_for_path
from kxlab.model.measures import Coverage, CoverageLevel, require_arch, require_settings
from kxlab.source.kbuild.conditions import (
    TRUE,
    UNKNOWN,
    Condition,
    find_option_names,
    negate_condition,
    require_all,
    require_any,
    require_last_branch,
    require_option,
)

ASSIGNMENT = re.compile(
    r"\s*(?:export\s+|override\s+)?([^\s:=]+?|[\w.-]+-\$\([^=]*?(?::m=y)?\))\s*[:+?]*=(.*)"
)
_LIST_VARIABLE = re.compile(r"(.+?)-(y|objs|\$[({].*CONFIG_.*)")
_CONDITIONAL = re.compile(r"\s*(else\b)?\s*(?:if(n?)(def|eq)\b\s*(.*?))?\s*")
_OPTION_COMPARISON = re.compile(r"\((y*),?((?:\$\(CONFIG_\w+\))+),?(y*)\)")
# kbuild links the members of these lists. Any other list defines a composite object.
_LINKED_LISTS = ("obj-y", "lib-y", "core-y", "drivers-y", "libs-y")
_MAX_CHAIN_LENGTH = 5

type FileReader = Callable[[str], str]  # returns "" for a path that does not exist
# For each operand, the variables that it is assigned to and the condition of each assignment.
type _AssignmentIndex = Mapping[str, list[tuple[str, Condition]]]


def split_logical_lines(text: str) -> list[str]:
    """The lines of a Makefile, with continuations joined and comments removed."""
    return re.sub(r"(?m)(?:^|[ \t])#.*", "", text.replace("\\\n", " ")).split("\n")


def find_build_targets(text: str) -> list[str]:
    """The objects and subdirectories that lines of a Makefile name."""
    return re.findall(r"(?<=[\s=])[\w/.-]+(?:\.o|/)(?=\s|$)", text)


def get_build_condition(path: str, read_file: FileReader) -> Condition:
    """The condition of the file's object or, if no Makefile lists one, of its directory."""
    file = PurePosixPath(path)
    condition = _find_target_condition(file.with_suffix(".o"), read_file)
    return condition or _get_directory_condition(file.parent, read_file)


def has_object_rule(path: str, read_file: FileReader) -> bool:
    return _find_target_condition(PurePosixPath(path).with_suffix(".o"), read_file) is not None


def is_directory_listed(directory: str, read_file: FileReader) -> bool:
    return _find_target_condition(PurePosixPath(directory), read_file) is not None


def is_included(path: str, makefile_text: str, config: Mapping[str, str]) -> bool:
    """Whether an include directive for a file with the name of `path` is active under `config`."""
    directive = re.compile(rf"\s*[-s]?include\b.*\b{re.escape(PurePosixPath(path).name)}\b")
    return any(
        directive.match(line) and require_all(*conditions).is_satisfied(config)
        for line, conditions in _parse_conditional_lines(makefile_text)
    )


def is_built(path: str, arch: Arch, config: Mapping[str, str], read_file: FileReader) -> bool:
    """Predict whether a build with `config` compiles `path` into an object of the kernel."""
    if path.startswith(("tools", "scripts")) or is_foreign(path, arch):
        return False
    condition = _find_target_condition(PurePosixPath(path).with_suffix(".o"), read_file)
    return condition is not None and condition.is_satisfied(config)


def is_foreign(path: str, arch: Arch) -> bool:
    """Whether `path` is in the directory of an architecture other than `arch`."""
    return explain_arch_mismatch(path, arch) is not None


def explain_arch_mismatch(path: str, arch: Arch) -> Coverage | None:
    """Name the architecture that `path` belongs to. None if it is `arch`'s or common code."""
    parts = path.split("/")
    if parts[0] != "arch" or len(parts) < 3:
        return None
    if not (owners := find_arches_for_path(path)):
        return Coverage(CoverageLevel.NOT_BUILT, f"needs {parts[1]}, which kxlab does not know")
    is_own = any(owner.kernel.source == arch.kernel.source for owner in owners)
    return None if is_own else require_arch(owners[0].name)


def explain_not_built(
    path: str, arch: Arch, config: Mapping[str, str], read_file: FileReader
) -> Coverage:
    if mismatch := explain_arch_mismatch(path, arch):
        return mismatch
    if missing := get_build_condition(path, read_file).find_missing_options(config):
        return require_settings(missing)
    if path.endswith(".h"):
        return Coverage(CoverageLevel.NOT_BUILT, "no built file includes it")
    return Coverage(CoverageLevel.NOT_BUILT, "the kernel's build does not use it")


def list_members(composite_path: str, read_file: FileReader) -> list[str]:
    """The objects that the object at `composite_path` is linked from, under any config."""
    composite = PurePosixPath(composite_path)
    index = _index_assignments(_read_makefile(composite.parent, read_file))
    return [
        normpath(composite.parent / operand)
        for operand, assignments in index.items()
        if operand.endswith(".o")
        and "$" not in operand
        and any(variable == f"{composite.stem}-y" for variable, _ in assignments)
    ]


def _read_makefile(directory: PurePosixPath, read_file: FileReader) -> str:
    return read_file(str(directory / "Kbuild")) or read_file(str(directory / "Makefile"))


def _get_directory_condition(directory: PurePosixPath, read_file: FileReader) -> Condition:
    """A directory that no Makefile lists has the condition of its parent."""
    if not directory.name:
        return TRUE
    condition = _find_target_condition(directory, read_file)
    return condition or _get_directory_condition(directory.parent, read_file)


def _find_target_condition(target: PurePosixPath, read_file: FileReader) -> Condition | None:
    """`target` is an object or a directory. None if no Makefile above it lists it."""
    alternatives = []
    for directory in target.parents:
        operand = str(target.relative_to(directory))
        text = _read_makefile(directory, read_file)
        conditions = list(_resolve_operand(operand, _index_assignments(text)))
        if directory.parent.parts == ("arch",):
            # The root Makefile includes arch/*/Makefile, whose paths are relative to the root.
            index = _index_assignments(read_file(str(directory / "Makefile")))
            conditions += _resolve_operand(str(target), index)
        if conditions:
            inherited = _get_directory_condition(directory, read_file)
            alternatives.append(require_all(inherited, require_any(*conditions)))
    return require_any(*alternatives) if alternatives else None


def _resolve_operand(
    operand: str, index: _AssignmentIndex, visited: frozenset[str] = frozenset()
) -> Iterator[Condition]:
    """Yield the condition of each chain of assignments that leads from `operand` to the link."""
    for variable, condition in index.get(operand, ()):
        if variable in _LINKED_LISTS:
            yield condition
        elif variable not in visited and len(visited) < _MAX_CHAIN_LENGTH:
            consumers = [
                consumer
                for name in (f"{variable.removesuffix('-y')}.o", f"$({variable})")
                for consumer in _resolve_operand(name, index, visited | {variable})
            ]
            # A list with no consumer is linked by a custom rule, as in a vDSO's Makefile.
            if consumers or (variable.endswith("-y") and f"{variable[:-2]}.o" not in index):
                yield require_all(require_any(*consumers or [TRUE]), condition)


def _parse_conditional_lines(text: str) -> Iterator[tuple[str, list[Condition]]]:
    """Each line other than a conditional directive, with the conditions that enclose it."""
    stack: list[list[Condition]] = []  # for each open conditional, the tests of its branches
    for line in filter(str.strip, split_logical_lines(text)):
        if line.strip() == "endif":
            del stack[-1:]
        elif directive := _CONDITIONAL.fullmatch(line):
            branches = stack.pop() if directive[1] and stack else []
            stack.append([*branches, _parse_test(directive) if directive[3] else TRUE])
        else:
            yield line, [require_last_branch(*each) for each in stack]


@lru_cache(256)
def _index_assignments(text: str) -> _AssignmentIndex:
    """NAME-y, NAME-objs and NAME-$(CONFIG_X) are all indexed as NAME-y."""
    index = defaultdict(list)
    for line, conditions in _parse_conditional_lines(text):
        if assignment := ASSIGNMENT.match(line):
            variable = assignment[1]
            if parts := _LIST_VARIABLE.fullmatch(variable):
                variable = f"{parts[1]}-y"
                combine = require_any if "$(or " in parts[2] else require_all
                conditions.append(combine(*map(require_option, find_option_names(parts[2]))))
            for operand in assignment[2].split():
                index[normpath(operand)].append((variable, require_all(*conditions)))
    return index


def _parse_test(directive: re.Match[str]) -> Condition:
    """Parse an ifdef, an ifeq that compares options with `y` or with nothing, or a negation."""
    operands = "".join(directive[4].split())
    options = [require_option(name) for name in find_option_names(operands)]
    comparison = _OPTION_COMPARISON.fullmatch(operands)
    if directive[3] == "def" and operands.startswith("CONFIG_"):
        test = options[0]
    elif comparison and comparison[1] + comparison[3] == "y" * len(options):
        test = require_all(*(require_option(option.name, "builtin") for option in options))
    elif comparison and not comparison[1] + comparison[3]:
        test = negate_condition(require_any(*options))
    else:
        test = UNKNOWN
    return negate_condition(test) if directive[2] else test
