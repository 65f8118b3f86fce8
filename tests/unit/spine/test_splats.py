"""Kernel reports in which `ksys_setsid` calls the faulty `use_item`.

The logs are from real kernels, except leak.log, which follows the formats in mm/kmemleak.c.
"""

from pathlib import Path

import pytest

from kxlab.guest import splats
from kxlab.guest.console import Console
from kxlab.model.diagnostic_matching import match_kernel_reports
from support.diffs import compute_hunks

REPORT_DIRECTORY = Path(__file__).parent / "logs" / "reports"
FAULT_INJECTION_DUMP = """FAULT_INJECTION: forcing a failure.
name failslab, interval 1, probability 0, space 0, times 0
Call Trace:
 dump_stack_lvl+0x8a/0xa0
 should_fail_ex+0x1a5/0x1c0
 unrelated+0x26/0x30
"""
ALLOCATION_FAILURE = """init: page allocation failure: order:0, mode:0xcc0(GFP_KERNEL)
Call Trace:
 warn_alloc+0x1a5/0x1c0
 unrelated+0x26/0x30
"""


def read_log(name):
    return (REPORT_DIRECTORY / f"{name}.log").read_text()


def parse_reports(*logs):
    return splats.find_splats("".join(logs).splitlines())


def parse_report(log):
    [report] = parse_reports(log)
    return report


@pytest.mark.parametrize(
    "name", sorted(x.stem for x in REPORT_DIRECTORY.glob("*-*") if "atomic" not in x.stem)
)
def test_an_oops_with_its_panic_is_one_report_with_one_stack(name):
    report = parse_report(read_log(name))
    frame_lines = report.lines[report.lines.index("Call Trace:") :]
    assert report.function == "use_item"
    assert [sum(x in line for line in frame_lines) for x in ("use_item", "ksys_setsid")] == [1, 1]


@pytest.mark.parametrize("path", sorted(REPORT_DIRECTORY.glob("*.log")), ids=lambda x: x.stem)
def test_a_report_does_not_depend_on_tasks_addresses_or_sizes(path):
    log = other_log = path.read_text()
    for old, new in [
        ("init/", "other task/1"),
        ("init(", "other task(1"),
        ('"init"', '"other"'),
        ("ffff8880", "ffff8881"),
        ("size 40", "size 96"),
    ]:
        other_log = other_log.replace(old, new)
    assert parse_report(other_log).site == parse_report(log).site


@pytest.mark.parametrize(
    ("name", "key", "function"),
    [
        ("use_after_free", "BUG: KASAN: slab-use-after-free (freed by destroy_item)", "use_item"),
        ("double_free", "BUG: KASAN: double-free (freed by destroy_item)", "destroy_item"),
        ("ubsan", "UBSAN: array-index-out-of-bounds in kernel/sys.c", "use_item"),
        ("list_corruption", "list_del corruption, ->next is LIST_POISON ()", "use_item"),
        ("refcount", "refcount_t: addition on ; use-after-free.", "use_item"),
        ("sleep", "BUG: sleeping function called from invalid context", "create_item"),
        ("held_lock", "WARNING: lock held when returning to user space!", "use_item"),
        ("lock_order", "WARNING: possible circular locking dependency detected", "use_item"),
        ("slab_poison", "BUG kmalloc-: Poison overwritten", "destroy_item"),
        ("slab_double_free", "BUG kmalloc-: Object already free", "destroy_item"),
        ("leak", "memory leak (called from use_item)", "create_item"),
    ],
)
def test_a_sanitizer_report_is_identified_by_the_code_that_caused_it(name, key, function):
    report = parse_report(read_log(name))
    assert (report.key, report.function) == (key, function)


def test_consecutive_reports_are_parsed_as_each_is_alone():
    names = [x.stem for x in sorted(REPORT_DIRECTORY.glob("*.log")) if "-" not in x.stem]
    logs = [read_log(name) for name in names]
    for ordered_logs in (logs, logs[::-1]):
        assert parse_reports(*ordered_logs) == [parse_report(log) for log in ordered_logs]


def test_a_kasan_report_of_an_access_that_then_faults_is_one_report():
    kasan_log = read_log("use_after_free").replace("slab-use-after-free", "null-ptr-deref")
    assert parse_reports(kasan_log, read_log("x86_64-oops")) == parse_reports(kasan_log)
    assert len(parse_reports(read_log("use_after_free"), read_log("x86_64-oops"))) == 2


def test_a_use_after_free_has_its_allocation_and_free_stacks():
    lines = parse_report(read_log("use_after_free")).lines
    assert "create_item" in lines[lines.index("Allocated by task 35:") + 1]
    assert "destroy_item" in lines[lines.index("Freed by task 35:") + 1]


@pytest.mark.parametrize(
    "headline",
    [
        "WARNING: possible recursive locking detected",
        "WARNING: inconsistent lock state",
        "WARNING: possible irq lock inversion dependency detected",
        "WARNING: HARDIRQ-safe -> HARDIRQ-unsafe lock order detected",
        "WARNING: bad unlock balance detected!",
        "WARNING: bad contention detected!",
        "WARNING: Nested lock was not taken",
        "WARNING: held lock freed!",
        "WARNING: suspicious RCU usage",
        "WARNING: init/35 still has locks held!",
        "[ BUG: Invalid wait context ]",
        "INFO: trying to register non-static key.",
        "BUG: spinlock recursion on CPU#0, init/35",
    ],
)
def test_each_kind_of_lockdep_report_has_its_site(headline):
    saved_headline = "WARNING: possible circular locking dependency detected"
    report = parse_report(read_log("lock_order").replace(saved_headline, headline))
    assert (report.message, report.function) == (headline, "use_item")
    assert "init" not in report.key


@pytest.mark.parametrize("dump", [FAULT_INJECTION_DUMP, ALLOCATION_FAILURE])
def test_a_failed_allocation_is_no_report_and_no_part_of_one(dump):
    assert parse_reports(dump) == []
    assert parse_reports(read_log("sleep"), dump) == parse_reports(read_log("sleep"))


def test_sleeping_in_atomic_context_is_one_report():
    assert parse_reports(read_log("sleep"), read_log("x86_64-atomic")) == parse_reports(
        read_log("sleep")
    )


@pytest.mark.parametrize("name", ["leak", "use_after_free"])
@pytest.mark.parametrize("function", ["use_item", "destroy_item", "create_item"])
def test_a_report_matches_on_base_only_with_the_same_functions(name, function):
    log = read_log(name)
    base, patched = parse_reports(log), parse_reports(log.replace(function, "other"))
    is_identifying = function in f"{base[0].key} {base[0].function}"
    assert bool(match_kernel_reports(base, patched, ())) != is_identifying
    source = f"void {function}(void)\n{{\n}}\n"
    rename = compute_hunks({"sys.c": source}, {"sys.c": source.replace(function, "other")})
    assert match_kernel_reports(base, patched, rename) == {0: 0}


def test_a_use_after_free_matches_if_the_freeing_function_is_inlined():
    log = read_log("use_after_free")
    patched = parse_reports(log.replace(" destroy_item+0x9/0x10\n", ""))
    assert match_kernel_reports(parse_reports(log), patched, ()) == {0: 0}


@pytest.mark.parametrize(
    ("arch", "register"), [("x86_64", "rax"), ("arm64", "x0"), ("riscv64", "a5"), ("sparc64", "g1")]
)
def test_an_oops_records_the_register_with_the_null_pointer(arch, register):
    registers = parse_report(read_log(f"{arch}-oops")).registers
    assert int(registers[register], 16) == 0
    assert not any(value.startswith(("ffff8", "fffff8")) for value in registers.values())


def parse_console(*parts):
    console = Console(["first", "second"])
    for line in "\n".join(parts).splitlines():
        console.parse_line(line)
    return console


def test_a_report_names_the_test_or_program_that_was_running():
    console = parse_console(
        read_log("ubsan"),
        "    # Subtest: list",
        read_log("list_corruption"),
        "ok 1 list",
        "ktap: 1..2\nktap: # run first",
        read_log("sleep"),
        "ktap: ok 1 first\nktap: # run second",
        read_log("use_after_free"),
        "kxlab-program: p1",
        read_log("leak") + read_log("use_after_free"),
        "kxlab-program: p2",
        read_log("x86_64-oops"),
    )
    assert [(problem.test, *problem.other_tests) for problem in console.find_problems()] == [
        ("",),
        ("kunit:list",),
        ("first",),
        ("p1", "p2"),
        ("p2",),
        ("second",),
    ]


def test_many_leaked_objects_do_not_end_the_boot():
    console = parse_console(read_log("leak") * 30)
    assert (console.crashed, len(console.find_problems())) == (False, 1)
