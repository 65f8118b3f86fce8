"""Gives the patched side's tests the names that the same tests have on base.

A kselftest case is named by its number, which shifts when a case is added or removed before it.
Any test can be renamed by the patch.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from kxlab.model.base import Outcome
from kxlab.model.change import Hunk
from kxlab.model.records import Boot, TestResult

# The fraction of a renaming hunk's removed lines that must come back under the new title.
_MIN_RENAME_SIMILARITY = 0.75
# A collection's name may contain slashes, so the program's name ends after the colon.
_PROGRAM = re.compile(r"(?:[^:]*:)?[^/]*")


def align_tests(boot: Boot, base: Sequence[Boot], hunks: Sequence[Hunk]) -> Boot:
    """`boot` with its tests renamed after their counterparts in the attempts `base`."""
    base_tests: dict[str, TestResult] = {}
    unstable_names = set()
    for test in (test for attempt in base for test in attempt.tests):
        first_result = base_tests.setdefault(test.name, test)
        if _get_title_pattern(first_result) != _get_title_pattern(test):
            unstable_names.add(test.name)
    pair_tests = partial(_pair_tests, unstable_names=unstable_names, hunks=hunks)
    base_groups = _group_by_program(list(base_tests.values()))
    program_names = pair_tests(base_groups[""], _group_by_program(boot.tests)[""])
    tests = []
    for test in boot.tests:
        program = _get_program(test)
        base_program = program_names.get(program, program)
        tests.append(replace(test, name=base_program + test.name.removeprefix(program)))
    case_names: dict[str, str] = {}
    for program, cases in _group_by_program(tests).items():
        if program:
            case_names |= pair_tests(base_groups[program], cases)
    aligned = (replace(test, name=case_names.get(test.name, test.name)) for test in tests)
    return replace(boot, tests=tuple(aligned))


def _pair_tests(
    base: Sequence[TestResult],
    patched: Sequence[TestResult],
    unstable_names: set[str],
    hunks: Sequence[Hunk],
) -> dict[str, str]:
    """The aligned name for the name of each test in `patched`."""
    unpaired_base = {test.name: test for test in base}
    unpaired_patched = {test.name: test for test in patched}
    aligned_names = {}

    def pair_by(
        get_key: Callable[[TestResult], object],
        is_same: Callable[[TestResult, TestResult], bool] = lambda old, new: True,
    ) -> None:
        candidates = defaultdict(list)
        for old in unpaired_base.values():
            candidates[get_key(old)].append(old)
        for new in list(unpaired_patched.values()):
            for old in candidates[get_key(new)]:
                if old.name in unpaired_base and is_same(old, new):
                    aligned_names[new.name] = old.name
                    del unpaired_base[old.name], unpaired_patched[new.name]
                    break

    def may_differ_in_title(old: TestResult, new: TestResult) -> bool:
        """A description can depend on the outcome, or contain random text."""
        return old.outcome is not new.outcome or old.name in unstable_names

    pair_by(lambda test: (test.name, _get_title(test)))
    pair_by(_get_title)
    pair_by(lambda test: _get_title_pattern(test) if _is_numbered(test) else test.name)
    pair_by(lambda test: None, partial(_is_renamed, hunks))
    pair_by(lambda test: test.name, may_differ_in_title)
    pair_by(lambda test: test.name, lambda old, new: new.outcome is not Outcome.PASS)
    base_names = {test.name for test in base}
    return aligned_names | {name: f"{name} (new)" for name in unpaired_patched.keys() & base_names}


def _is_renamed(hunks: Sequence[Hunk], old: TestResult, new: TestResult) -> bool:
    """Whether the hunks that mention either title do little else than exchange the two."""
    old_words, new_words = set(_split_words(_get_title(old))), set(_split_words(_get_title(new)))
    differing_words = old_words ^ new_words
    preserved_count = removed_count = 0
    has_substitution = False
    for hunk in hunks:
        if not any(word in line.lower() for line in hunk.lines for word in differing_words):
            continue
        removed = [
            words for _, text in hunk.get_changed_lines("-") if (words := _split_words(text))
        ]
        added = [words for _, text in hunk.get_changed_lines("+") if (words := _split_words(text))]
        if not any(old_words - new_words <= set(words) for words in removed):
            continue
        added_by_remainder = {_remove_words(words, differing_words): words for words in added}
        for words in removed:
            removed_count += 1
            if replacement := added_by_remainder.get(_remove_words(words, differing_words)):
                preserved_count += 1
                has_substitution |= differing_words <= set(words) ^ set(replacement)
    return has_substitution and preserved_count >= _MIN_RENAME_SIMILARITY * removed_count


def _split_words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", text.lower())


def _remove_words(words: Sequence[str], excluded: set[str]) -> tuple[str, ...]:
    return tuple(word for word in words if word not in excluded)


def _get_program(test: TestResult) -> str:
    return _PROGRAM.findall(test.name)[0] or test.name


def _group_by_program(tests: Sequence[TestResult]) -> dict[str, list[TestResult]]:
    """Cases by the name of their program or suite. Programs themselves are under ""."""
    groups = defaultdict(list)
    for test in tests:
        program = _get_program(test)
        groups["" if program == test.name else program].append(test)
    return groups


def _is_numbered(test: TestResult) -> bool:
    return test.name.rpartition("/")[2].isdecimal()


def _get_title(test: TestResult) -> str:
    """A numbered case's TAP description, or else the test's name."""
    return test.message.partition("#")[0].strip() if _is_numbered(test) else test.name


def _get_title_pattern(test: TestResult) -> str:
    """The title without numbers, which may be addresses, PIDs or durations."""
    return re.sub(r"\b(0x[0-9a-f]+|[0-9a-f]{8,})\b|\d+", "0", _get_title(test))
