"""Extracts the paths that a makefile refers to, under any configuration and without running it."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from kxlab.source.build_inputs.references import (
    SOURCE_ROOT_VARIABLES,
    Reference,
    ReferenceKind,
    get_ancestors,
    remove_output_redirections,
)
from kxlab.source.kbuild.makefiles import ASSIGNMENT, split_logical_lines

MAX_EXPANSION_DEPTH = 4
MAX_EXPANSION_COUNT = 64

# Placeholders for the source root, the makefile's directory, and a variable of unknown value.
_ROOT, _DIRECTORY, _UNKNOWN = "\x01", "\x02", "\x03"
_DIRECTORY_VARIABLES = ("src", "obj", "CURDIR", "OUTPUT")

_MAKEFILE_NAME = re.compile(r"Makefile.*|(GNU)?makefile|Kbuild.*|Build|Platform|.*\.(mk|mak)")
_VARIABLE = re.compile(r"\$(?:[({]([\w.-]+)[)}]|[\w@<^*])")
_WORD = re.compile(rf"(?:{_VARIABLE.pattern}|[\w./*?%+\[\]-])+")
_RULE = re.compile(r"([^\t:=][^:=]*):(?!=)([^;]*)")
_SUBSTITUTION = re.compile(
    r"\$\((?:patsubst\s[^,]*,|addsuffix\s|[\w-]+:[^=\s]*=)\s*((?:\$\(\w+\)|[\w/%-])*\.[\w.]+)"
)
_OUTPUT_LIST = re.compile(r"(?i)\s*[\w.-]*(clean|mrproper|phony)[\w.-]*\s*[:+?]*[=:]")
# Commands and operands that name a file without reading it.
_NON_READING_TEXT = re.compile(
    r"""\b(?:echo|rm|mkdir)\s(?:(?!\$\(shell|\$\$\(|\$\(file)[^;&|`])*"""
    r"""|-i?name\s+\S+|\$\((?:error|warning|info)\s[^$]*"""
)
_INCLUDE_OPTION = re.compile(r"(?<![\w-])(?:-I|-iquote|-isystem|-idirafter)[\s,]*([^\s,]+)")


def is_makefile(path: str) -> bool:
    return bool(_MAKEFILE_NAME.fullmatch(posixpath.basename(path)))


def is_global_makefile(path: str) -> bool:
    """Whether make reads `path` on behalf of other directories."""
    return "/" not in path or path.startswith(("scripts/Makefile.", "scripts/Kbuild."))


def parse_makefile(path: str, text: str) -> set[Reference]:
    return set(_MakefileParser(path, text).parse_references())


def _split_words(text: str) -> list[str]:
    return [match[0] for match in _WORD.finditer(text)]


class _MakefileParser:
    def __init__(self, path: str, text: str) -> None:
        self.path = path
        self.directory = posixpath.dirname(path)
        self.is_global = is_global_makefile(path)
        self.lines = [
            line
            for line in split_logical_lines(text)
            if line.strip() and not _OUTPUT_LIST.match(line)
        ]
        self.variables: dict[str, list[str]] = defaultdict(list)
        self.rules: list[tuple[list[str], list[str]]] = []
        for line in self.lines:
            if not self.is_global:
                # A substitution derives one name from another, as a pattern rule does.
                for replacement in _SUBSTITUTION.findall(line):
                    self.rules.append(
                        (["%"], [replacement if "%" in replacement else f"%{replacement}"])
                    )
            if assignment := ASSIGNMENT.match(line):
                self.variables[assignment[1]] += _split_words(assignment[2])
            elif rule := _RULE.match(line):
                self.rules.append((_split_words(rule[1]), _split_words(rule[2])))
        self.targets = {target for targets, _ in self.rules for target in targets}
        self.prefixes = {
            prefix
            for operand in re.findall(r"\$\((?:addprefix\s+|patsubst\s+%,\s*)([^\s,]+)", text)
            for prefix in self.expand_word(operand.partition("%")[0])
            if not prefix.startswith("-") and prefix != f"{_ROOT}/"
        }

    def parse_references(self) -> Iterator[Reference]:
        words: set[str] = set()
        for line in self.lines:
            yield from self.parse_line(line, words)
        for word in words:
            yield from self.create_references(ReferenceKind.MAKE_WORD, word)
            if word.endswith("config") and "/" not in word:
                directories = ("arch/*/configs", "kernel/configs")
                yield Reference(self.path, ReferenceKind.FILE, word, directories)
            if not self.is_global and _ROOT not in word and _DIRECTORY not in word:
                for prefix in self.prefixes:
                    yield from self.create_references(ReferenceKind.MAKE_WORD, prefix + word)
        yield from self.apply_pattern_rules(words)

    def parse_line(self, line: str, words: set[str]) -> Iterator[Reference]:
        """Yields the references of a specific kind, and adds all other words to `words`."""
        for operand in _INCLUDE_OPTION.findall(line):
            for word in self.expand_all(operand):
                yield from self.create_references(ReferenceKind.INCLUDE_DIRECTORY, word)
        line = remove_output_redirections(_INCLUDE_OPTION.sub(" ", line))
        line = _NON_READING_TEXT.sub(" ", line)
        if directive := re.match(r" *[-s]?include\s(.*)", line):
            for word in self.expand_all(directive[1]):
                yield from self.create_references(
                    ReferenceKind.MAKEFILE, word.replace("%", _UNKNOWN)
                )
            return
        for operand in re.findall(r"(?:-include|-imacros)\s+(\S+)", line):
            if "$" not in operand:
                yield Reference(self.path, ReferenceKind.INCLUDE, operand)
        assignment = ASSIGNMENT.match(line)
        is_command = line.startswith("\t") and not assignment
        for word in self.expand_all(assignment[2] if assignment else line):
            if word.startswith("/"):  # outside the tree, or part of a sed expression
                continue
            is_bare = "/" not in word
            if "%" in word or (is_bare and "*" in word and "wildcard" not in line):
                continue
            is_phony = word in self.targets and self.is_global
            if is_bare and "." not in word and (is_command or is_phony):
                continue
            words.add(word)
            if word.startswith((_ROOT, _DIRECTORY)) or line.startswith("TEST_"):
                yield from self.create_references(ReferenceKind.DATA_DIRECTORY, word)

    def apply_pattern_rules(self, words: set[str]) -> Iterator[Reference]:
        names = (posixpath.basename(word) for word in words if "." in word or not self.is_global)
        stems = set()
        for name in names:
            if re.fullmatch(r"\w[\w.+-]*", name):
                is_version = re.fullmatch(r"[\d.]+", name)
                stems.add(name if is_version else name.partition(".")[0])
        for targets, prerequisites in self.rules:
            patterns = [word for word in self.expand_all(" ".join(prerequisites)) if "%" in word]
            for pattern in patterns:
                if self.is_global and not re.search(r"%.*[._]\w", pattern):
                    continue
                if self.is_global and (suffix := re.search(r"%([._][\w.]+)$", pattern)):
                    yield Reference(self.path, ReferenceKind.SOURCE_SUFFIX, suffix[1])
                for target in targets:
                    prefix, _, rest = posixpath.basename(target).partition("%")
                    for stem in stems:
                        stem = stem.removeprefix(prefix).removesuffix(rest.partition(".")[0])
                        yield from self.create_references(
                            ReferenceKind.MAKE_WORD, pattern.replace("%", stem)
                        )

    def expand_all(self, text: str) -> set[str]:
        return {expansion for word in _split_words(text) for expansion in self.expand_word(word)}

    def expand_word(self, word: str, depth: int = 0) -> list[str]:
        """Every value of `word`, given the assignments in this makefile."""
        if not (variable := _VARIABLE.search(word)):
            return [word]
        name = variable[1]
        values = [_UNKNOWN]
        if name in SOURCE_ROOT_VARIABLES:
            values = [_ROOT]
        elif name in _DIRECTORY_VARIABLES:
            values = [_DIRECTORY]
        elif depth < MAX_EXPANSION_DEPTH and name not in ("ARCH", "SRCARCH"):
            assigned = self.variables.get(name, [])
            if 0 < len(assigned) <= MAX_EXPANSION_COUNT:
                values = [value for each in assigned for value in self.expand_word(each, depth + 1)]
        head, tails = word[: variable.start()], self.expand_word(word[variable.end() :], depth)
        expansions = dict.fromkeys(head + value + tail for value in values for tail in tails)
        return list(expansions)[:MAX_EXPANSION_COUNT]

    def create_references(self, kind: ReferenceKind, word: str) -> Iterator[Reference]:
        """The reference for an expanded `word`, unless variables leave it wholly unknown."""
        word = word.replace(f"{_ROOT}/{_DIRECTORY}", _DIRECTORY)
        prefix, _, relative_path = word.partition("/")
        if prefix not in (_ROOT, _DIRECTORY, _UNKNOWN):
            relative_path = word
        relative_path = posixpath.normpath(relative_path).strip("/")
        pattern = re.sub(f"[{_ROOT}{_DIRECTORY}{_UNKNOWN}]+", "*", relative_path)
        is_search_path = kind is ReferenceKind.INCLUDE_DIRECTORY
        if prefix == _ROOT:
            directories: tuple[str, ...] = ("",)
        elif ("/" in pattern or is_search_path) and re.match(r"\w", pattern):
            # make runs in the source root, and an included makefile inherits a parent's $(src).
            directories = get_ancestors(self.path)
        else:
            directories = (self.directory,)
        if not is_search_path:
            stem = posixpath.basename(relative_path).lstrip(".").partition(".")[0]
            has_unknown_stem = _UNKNOWN in stem and not re.search(r"[A-Za-z0-9]{2}|\w_|_\w", stem)
            if self.is_global and not re.search(r"\w", pattern):
                return
            if has_unknown_stem or not pattern.strip("./"):
                return
            # In scripts/Makefile.*, $(src) is the directory being built, which is unknown here.
            if self.is_global and self.directory and prefix != _ROOT and "*" in pattern:
                return
            if relative_path.startswith(f"{_UNKNOWN}/") and "" in directories:
                return
        yield Reference(self.path, kind, pattern, directories, prefix == _UNKNOWN)
