"""Decides which diagnostics of the patched side are diagnostics that base has too.

Equal keys do not suffice, because one file can give the same message in several functions. Equal
locations are not required, because a patch can move code, or rename or inline its function.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import dropwhile

from kxlab.model.change import Hunk
from kxlab.model.diff_side import DiffSide
from kxlab.model.records import Diagnostic

_FRAME = re.compile(r"(\w+)[.\w]*\+0x\w+/0x")
_COMPILER_SUFFIX = re.compile(r"(; did you mean .*\?|; expected \d+, have \d+)?( \[-W[^]]*\])?$")
# In the key of a leak or a use after free. Inlining and renames can change the function.
_RELATED_FUNCTION = re.compile(r" \((?:called from|freed by) (\w+)\)$")
_SYSCALL_WRAPPER = re.compile(r"^__(x64|ia32|arm64|riscv|s390x?|se|do)_(?=(compat_)?sys_)")
_ASSERTION = re.compile(r"(WARN|BUG)\w*\(")
_INLINE_SPECIFIER = re.compile(r"(?:__always_|no)?inline")
_FRAME_SIZE_OPTION = re.compile(r"\[-W(frame-larger-than|stack-usage)")

type _Rule = Callable[[Diagnostic, Diagnostic], bool]


def find_new_diagnostics(
    base: Sequence[Diagnostic], patched: Sequence[Diagnostic], hunks: Sequence[Hunk]
) -> list[Diagnostic]:
    """The build diagnostics in `patched` that have no counterpart in `base`.

    `hunks` is the diff between the two revisions, and is empty for two builds of one revision.
    """
    matcher = _Matcher(hunks)
    rules = (
        matcher.is_same_line,
        matcher.is_same_function,
        matcher.is_restructured,
        matcher.is_inlined,
        matcher.lacks_location,
    )
    matches = matcher.pair_diagnostics(base, patched, rules)
    return [diagnostic for index, diagnostic in enumerate(patched) if index not in matches]


def select_on_added_lines(
    warnings: Iterable[Diagnostic], hunks: Sequence[Hunk]
) -> list[Diagnostic]:
    """The `warnings` on lines that `hunks` add, for when base has no build to compare with."""
    added_lines = {
        (hunk.path, line_number) for hunk in hunks for line_number, _ in hunk.get_changed_lines("+")
    }
    return [warning for warning in warnings if (warning.path, warning.line) in added_lines]


def get_diagnostic_subject(diagnostic: Diagnostic) -> str:
    """The subject of its finding's key, without the parts that differ between GCC releases."""
    text = _COMPILER_SUFFIX.sub("", diagnostic.key, count=1)
    return f"{text} {diagnostic.function}".strip()


def match_kernel_reports(
    base: Sequence[Diagnostic], patched: Sequence[Diagnostic], hunks: Sequence[Hunk]
) -> dict[int, int]:
    """For the index of each kernel report in `patched` that base has too, its index in `base`."""
    matcher = _Matcher(hunks)
    rules = (
        matcher.is_same_line,
        matcher.is_same_statement,
        matcher.is_restructured,
        matcher.is_same_symbol,
    )
    matches = matcher.pair_diagnostics(base, patched, rules)
    if not matcher.adds_assertion():
        # Inlining can turn one report into several, one for each call site.
        for patched_index, new in enumerate(patched):
            for base_index, old in enumerate(base):
                if matcher.is_inlined_symbol(old, new):
                    matches.setdefault(patched_index, base_index)
    return matches


class _Matcher:
    """Each rule takes a diagnostic of base, `old`, and one of patched, `new`."""

    def __init__(self, hunks: Sequence[Hunk]) -> None:
        self._base, self._patched = DiffSide(hunks, "-"), DiffSide(hunks, "+")
        old_definitions, new_definitions = self._base.definitions, self._patched.definitions
        self._removed_functions = old_definitions.keys() - new_definitions.keys()
        self._added_functions = new_definitions.keys() - old_definitions.keys()
        self._inlining_changes = {
            name
            for name in old_definitions.keys() & new_definitions.keys()
            if _INLINE_SPECIFIER.findall(old_definitions[name].text)
            != _INLINE_SPECIFIER.findall(new_definitions[name].text)
        }
        # A definition that replaces another in the same hunk is a rename: old name by new name.
        self._old_names: dict[str, str] = {}
        removed_by_hunk = defaultdict(list)
        for name, line in old_definitions.items():
            if name in self._removed_functions:
                removed_by_hunk[line.hunk_index].append(name)
        for name, line in new_definitions.items():
            if name in self._added_functions and removed_by_hunk[line.hunk_index]:
                self._old_names[name] = removed_by_hunk[line.hunk_index].pop(0)

    def pair_diagnostics(
        self, base: Sequence[Diagnostic], patched: Sequence[Diagnostic], rules: Sequence[_Rule]
    ) -> dict[int, int]:
        """Pair diagnostics of equal text one to one. An earlier rule in `rules` has priority."""
        unmatched_by_text = defaultdict(list)
        for base_index, old in enumerate(base):
            unmatched_by_text[_get_text(old)].append(base_index)
        matches: dict[int, int] = {}
        for rule in rules:
            for patched_index, new in enumerate(patched):
                if patched_index in matches:
                    continue
                text = _get_text(new)
                if text not in unmatched_by_text:
                    text = re.sub(r"\w+", lambda word: self._get_old_name(word[0]), text)
                for base_index in unmatched_by_text.get(text, ()):
                    if rule(base[base_index], new):
                        matches[patched_index] = base_index
                        unmatched_by_text[text].remove(base_index)
                        break
        return matches

    def adds_assertion(self) -> bool:
        removed_texts = {line.text for line in self._base.changed_lines}
        added_texts = {line.text for line in self._patched.changed_lines}
        return any(_ASSERTION.search(text) for text in added_texts - removed_texts)

    def is_same_line(self, old: Diagnostic, new: Diagnostic) -> bool:
        """Both are on one line that the patch does not change."""
        if not old.line or old.path != new.path:
            return False
        if self._base.get_changed_line(old.path, old.line):
            return False
        if self._patched.get_changed_line(new.path, new.line):
            return False
        old_index = self._base.get_common_index(old.path, old.line)
        return old_index == self._patched.get_common_index(new.path, new.line)

    def is_same_function(self, old: Diagnostic, new: Diagnostic) -> bool:
        """The compiler names the same function of the same file."""
        old_names = new.function, self._get_old_name(new.function)
        return bool(old.function) and old.path == new.path and old.function in old_names

    def is_same_statement(self, old: Diagnostic, new: Diagnostic) -> bool:
        """The patch moves the line without editing it."""
        old_line = self._base.get_changed_line(old.path, old.line)
        new_line = self._patched.get_changed_line(new.path, new.line)
        return bool(old_line and new_line and old_line.text == new_line.text)

    def is_restructured(self, old: Diagnostic, new: Diagnostic) -> bool:
        """The patch edits the line, or moves, renames, inlines or splits its function."""
        old_line = self._base.get_changed_line(old.path, old.line)
        new_line = self._patched.get_changed_line(new.path, new.line)
        if not (old_line and new_line):
            return False
        old_function, new_function = old_line.function, new_line.function
        if old_function in (new_function, self._get_old_name(new_function)):
            return True
        is_removed = old_function in self._removed_functions
        is_added = new_function in self._added_functions
        return (
            (is_removed and is_added and old_line.text == new_line.text)
            or (is_removed and self._base.has_changed_call(new_function, old_function))
            or (is_added and self._patched.has_changed_call(old_function, new_function))
        )

    def is_inlined(self, old: Diagnostic, new: Diagnostic) -> bool:
        """The patch changes whether the compiler inlines the function of either.

        Inlining moves a function's stack frame to its caller, but none of its source lines.
        """
        if old.line and new.line and not _FRAME_SIZE_OPTION.search(new.key):
            return False
        return old.path == new.path and bool({old.function, new.function} & self._inlining_changes)

    def lacks_location(self, old: Diagnostic, new: Diagnostic) -> bool:
        """The diff cannot tell the two apart: one has no line, or their file is generated."""
        return old.key == new.key and (not old.line or not new.line or "generated/" in old.path)

    def is_same_symbol(self, old: Diagnostic, new: Diagnostic) -> bool:
        """Kernel reports without a source line are in the same function."""
        old_names = new.function, self._get_old_name(new.function)
        return (
            not (old.line and new.line)
            and old.function in old_names
            and self._has_same_related_function(old, new)
        )

    def is_inlined_symbol(self, old: Diagnostic, new: Diagnostic) -> bool:
        """Kernel reports without a source line differ in their function by inlining alone."""
        if (old.line and new.line) or old.function == new.function:
            return False
        if _RELATED_FUNCTION.sub("", old.key) != _RELATED_FUNCTION.sub("", new.key):
            return False
        return self._has_same_related_function(old, new) and (
            self.is_inlined(old, new)
            or old.function in self._removed_functions
            or _find_caller(old, old.function) == new.function
            or _find_caller(new, new.function) == old.function
        )

    def _has_same_related_function(self, old: Diagnostic, new: Diagnostic) -> bool:
        """The functions that the two keys name are equal, up to a rename or inlining."""
        old_match, new_match = _RELATED_FUNCTION.search(old.key), _RELATED_FUNCTION.search(new.key)
        if not (old_match and new_match):
            return True
        old_name, new_name = old_match[1], new_match[1]
        return (
            old_name in (new_name, self._get_old_name(new_name))
            or get_portable_name(_find_caller(old, old_name)) == new_name
            or get_portable_name(_find_caller(new, new_name)) == old_name
        )

    def _get_old_name(self, name: str) -> str:
        return self._old_names.get(name, name)


def _get_text(diagnostic: Diagnostic) -> str:
    """The key without its path and the functions that it names, which change when code moves."""
    key = _RELATED_FUNCTION.sub("", diagnostic.key)
    if _FRAME_SIZE_OPTION.search(key):
        key = key.replace(f" in '{diagnostic.function}'", "")
    return re.sub(r"[\w./+-]+\.[chS]\b(?=:|$| in )", "", key, count=1)


def _find_caller(report: Diagnostic, function: str) -> str:
    """The function below `function` in the report's stacks, or ""."""
    frame_lines = (line for line in report.lines if line[:200] != report.message[:200])
    frames = dropwhile(lambda frame: frame != function, _FRAME.findall("\n".join(frame_lines)))
    return next((frame for frame in frames if frame != function), "")


def get_portable_name(function: str) -> str:
    """`function`, without the prefix that an architecture gives to a system call's entry point."""
    return _SYSCALL_WRAPPER.sub("", function)
