"""A patch's constants, and whether a difference is a finding or an advisory."""

from errno import EINVAL, ENOSYS
from types import SimpleNamespace

import pytest

from kxlab.checks.syscalls.findings import describe_difference
from kxlab.config.architecture import get_arch
from kxlab.context.job import SeriesCommit
from kxlab.model.base import Sides
from kxlab.model.change import Hunk
from kxlab.model.measures import Coverage, CoverageLevel
from kxlab.workloads.syscall_programs.comparison import find_differences
from kxlab.workloads.syscall_programs.patch_constants import list_hints, parse_definitions
from kxlab.workloads.syscall_programs.program import Number
from support.syscall_calls import ABI, create_call, create_hunk, create_program, encode_results

HEADER, TABLE = "include/uapi/linux/fcntl.h", "arch/x86/entry/syscalls/syscall_64.tbl"
NEW_FLAG = create_hunk(HEADER, "+#define DUP_NEW (1U << 3)")
NEW_CALL = create_hunk(TABLE, "+292\tcommon\tdup3\tsys_dup3")
CODE = create_hunk("fs/file.c", "+return 0;")
VERSION = create_hunk("Makefile", " PATCHLEVEL = 12", "-SUBLEVEL = 1", "+SUBLEVEL = 2")
NEW_VALUE = Number(8, undescribed=8)


def describe_dup3(hunks, argument=NEW_VALUE, results=(-EINVAL, 0), series=()):
    """The `source` of a commit in `series` is the set of paths that it changes."""
    program = create_program(create_call("dup3", argument))
    [difference] = find_differences(program, Sides(*([encode_results(x)] for x in results)), ABI)
    context = SimpleNamespace(
        check="syscalls",
        job=SimpleNamespace(
            arch=get_arch("x86_64"), hunks=hunks, series=series, sources=Sides((), ())
        ),
        host=SimpleNamespace(
            source_store=SimpleNamespace(get_changed_paths=lambda _, paths: paths)
        ),
        save_artifact=lambda name, _: name,
    )
    search = SimpleNamespace(coverage=[Coverage(CoverageLevel.BUILT)] * len(hunks))
    return describe_difference(context, SimpleNamespace(abis=[ABI]), search, difference)


def test_hints_list_changed_lines_first_with_their_neighbours():
    hunk = create_hunk("a.c", " f(100);", "+if (x > LIMIT || x & O_PATH)", "-return -EINVAL + 010;")
    hints = list_hints([hunk], {"O_PATH": 64, "EINVAL": 22}, lambda _: "#define LIMIT 0x20UL\n")
    assert hints == [32, 31, 33, 64, 63, 65, 8, 7, 9, 100, 99, 101]


@pytest.mark.parametrize(
    "hunks",
    [
        [],
        [Hunk("logo.png")],
        [create_hunk("a.c", "", "+" + "9" * 5000, "+#define A 0x" + "f" * 99)],
    ],
    ids=["empty change", "binary file", "huge literals"],
)
def test_change_without_usable_constants_has_no_hints(hunks):
    assert list_hints(hunks, {}, lambda _: "") == []


def test_definitions_are_parsed_line_by_line():
    text = "#define GUARD\n#define A BIT(4) /* 7 */\n\tB = 09,\n#define C (A + B)\n#define D(x) 1\n"
    assert parse_definitions(text) == {"A": 16, "B": 9}


def test_finding_has_its_key_both_results_and_its_c_file():
    [finding] = describe_dup3([CODE]).findings
    assert (finding.key, finding.log.path) == ("syscalls:dup3", "syscalls-dup3.c")
    assert finding.message == "user-visible change: dup3 gives 0, where base gives EINVAL"
    assert finding.lines == ("dup3(8)", "  -> result: base EINVAL, patched 0")


@pytest.mark.parametrize(
    ("hunk", "argument", "results"),
    [
        (NEW_FLAG, NEW_VALUE, (-EINVAL, 0)),
        (NEW_FLAG, Number(9, "O_WRONLY | DUP_NEW"), (-EINVAL, 0)),
        (create_hunk(HEADER, "+\tF_NEW = 1030,"), Number(1030, undescribed=1030), (-EINVAL, 0)),
        (NEW_CALL, 0, (-ENOSYS, 0)),
    ],
)
def test_added_value_or_call_is_an_advisory(hunk, argument, results):
    result = describe_dup3([CODE, hunk], argument, results)
    assert result.findings == ()
    assert "user-space headers" in result.advisories[0].message


@pytest.mark.parametrize(
    ("hunk", "argument", "results"),
    [
        pytest.param(NEW_FLAG, Number(16, undescribed=16), (-EINVAL, 0), id="other flag"),
        pytest.param(NEW_FLAG, Number(24, undescribed=24), (-EINVAL, 0), id="further flag"),
        pytest.param(NEW_FLAG, 8, (-EINVAL, 0), id="equal size"),
        pytest.param(NEW_FLAG, NEW_VALUE, (0, -EINVAL), id="base takes it"),
        pytest.param(NEW_CALL, 0, (-EINVAL, 0), id="base has the call"),
        pytest.param(
            create_hunk(TABLE, "+1 common other sys_other"), 0, (-ENOSYS, 0), id="other call"
        ),
        pytest.param(
            create_hunk("fs/internal.h", *NEW_FLAG.lines), NEW_VALUE, (-EINVAL, 0), id="private"
        ),
        pytest.param(
            create_hunk(f"tools/{HEADER}", *NEW_FLAG.lines), NEW_VALUE, (-EINVAL, 0), id="copy"
        ),
        pytest.param(
            create_hunk(HEADER, "-#define DUP_NEW 8", *NEW_FLAG.lines),
            NEW_VALUE,
            (-EINVAL, 0),
            id="moved",
        ),
    ],
)
def test_other_difference_is_a_finding(hunk, argument, results):
    result = describe_dup3([CODE, hunk], argument, results)
    assert (len(result.findings), result.advisories) == (1, ())


def create_commit(number, path, **flags):
    return SeriesCommit("subject", {path}, number=number, **flags)


BACKPORT = create_commit(1, CODE.path, is_backport=True)


@pytest.mark.parametrize(
    ("hunks", "series", "is_advisory"),
    [
        pytest.param([CODE], [BACKPORT], True, id="backport"),
        pytest.param([CODE, VERSION], [BACKPORT, create_commit(2, "Makefile")], True, id="release"),
        pytest.param([CODE], [create_commit(1, CODE.path)], False, id="no backport"),
        pytest.param([CODE], [], False, id="no commits"),
        pytest.param([CODE], [BACKPORT, create_commit(2, CODE.path)], False, id="mixed"),
        pytest.param(
            [CODE, create_hunk("Makefile", "-KBUILD_CFLAGS += -funsigned-char")],
            [BACKPORT, create_commit(2, "Makefile")],
            False,
            id="compiler flags",
        ),
        pytest.param([CODE], [create_commit(5, CODE.path, is_backport=True)], False, id="sample"),
        pytest.param(
            [CODE],
            [create_commit(5, CODE.path, is_backport=True, skips_only_backports=True)],
            True,
            id="sample of backports",
        ),
    ],
)
def test_only_backports_make_an_advisory(hunks, series, is_advisory):
    result = describe_dup3(hunks, series=series)
    assert (bool(result.advisories), bool(result.findings)) == (is_advisory, not is_advisory)
