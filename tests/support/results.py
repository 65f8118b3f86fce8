"""Synthetic results for the report tests. No value here was measured."""

from enum import Enum

import msgspec
from msgspec.structs import replace

from kxlab.model.base import Log, Outcome, Sides
from kxlab.model.change import Change, Hunk
from kxlab.model.findings import Finding, Kind, create_missing_result
from kxlab.model.measures import (
    Bench,
    CodeDiff,
    Coverage,
    CoverageLevel,
    Delta,
    FunctionChange,
    Hook,
    HookResult,
    HookStatus,
    Profile,
    Size,
)
from kxlab.model.policy import Policy
from kxlab.model.records import Boot, Build, Diagnostic, TestResult
from kxlab.model.result import Result, Target, Verdict

ARCHES = ("x86_64", "arm64", "riscv64", "s390x", "sparc64")
HUNKS = (
    Hunk(
        "lib/tail.c",
        "@@ -9,2 +9,2 @@",
        9,
        9,
        (" ", "-static void tail(void)", "+inline void tail(void)"),
    ),
    Hunk("arch/x86/hook.h", "@@ -4 +4 @@", 4, 4, ("-#define HOOK 0", "+#define HOOK 1")),
    Hunk("drivers/toy.c", "@@ -7 +7,2 @@ probe", 7, 7, (" \tint n;", "+\tn = 1;")),
)
EXECUTED = Coverage(CoverageLevel.EXECUTED, workloads=("boot", "switch"))
NOT_BUILT = Coverage(CoverageLevel.NOT_BUILT, "needs CONFIG_TOY")


def create_equal_sides(value):
    return Sides(value, value)


def create_bench(base, patched, unit="switch"):
    base_profile = Profile({"__schedule": base - 90, "finish_task_switch": 90}, 21, 48, 61, 14)
    patched_profile = Profile({"__schedule": patched}, 18, 42, 57, 13)
    return Bench(
        Sides(base, patched), unit, Sides(base, patched), Sides(base_profile, patched_profile)
    )


def create_size(growth):
    return Size(
        bytes=Sides(3_000_000, 3_000_000 + growth),
        image=create_equal_sides(1_500_160),
        bss=create_equal_sides(200_000),
        percpu=create_equal_sides(30_000),
        kallsyms=Sides(400_000, 399_984),
        padding=Sides(90_000, 90_000 - growth),
        sections=(Delta(".text", 2_000_000, 2_000_000 + growth),),
        objects=(Delta("kernel/sched/core.o", 50_000, 50_000 + growth),),
        symbols=(
            Delta("finish_task_switch", 520, 0),
            Delta("__schedule", 1500, 1980),
            Delta("schedule_tail", 80, 120 + growth),
        ),
    )


def create_target(arch="x86_64", **changes):
    arch_index = ARCHES.index(arch)
    tests = (TestResult("sync_core", Outcome.PASS), TestResult("post_lock_switch", Outcome.PASS))
    console_log = Log(
        f"{arch}/smoke.log", "Run /init as init process\nok 1 sync_core", "qemu -m 128"
    )
    build = Build(Outcome.PASS, f"{arch}-gcc 12.2.0", log=Log(f"{arch}/build.log", "done", "make"))
    hook_result = (
        HookResult(HookStatus.PROVED, "the serialising instruction ran only after registration")
        if arch in ("x86_64", "riscv64")
        else HookResult(HookStatus.ABSENT, "the return to user mode serialises")
    )
    functions = (
        FunctionChange(
            "finish_task_switch", Sides(520, 0), Sides(".text", ""), ("__schedule", "schedule_tail")
        ),
        FunctionChange(
            "__schedule",
            Sides(1500, 1980),
            create_equal_sides(".sched.text"),
            calls_lost=("finish_task_switch",),
            asm=("@@ -1,2 +1,2 @@", " mov %rax,%rdi", "-call <finish_task_switch>", "+sti"),
        ),
    )
    target = Target(
        id=f"{arch}-gcc-lean",
        arch=arch,
        build=create_equal_sides(build),
        boots=create_equal_sides(
            (Boot("smoke", Outcome.PASS, "QEMU 7.2", cpus=2, log=console_log, tests=tests),)
        ),
        size=create_size(300 - 100 * arch_index),
        bench={
            "switch": create_bench(700.0 + 100 * arch_index, 680.0 + 97 * arch_index),
            "switch-pipe": create_bench(2400.5 + 100 * arch_index, 2380.5 + 100 * arch_index),
            "switch-idle": create_bench(3100.0, 3094.0 + 2 * arch_index),
            "switch-thread": create_bench(600.0, 580.0),
        },
        hooks=(Hook("sync_core.switch", create_equal_sides(hook_result)),),
        coverage=(
            EXECUTED,
            Coverage(CoverageLevel.NOT_BUILT, "x86 only")
            if arch_index
            else Coverage(CoverageLevel.BUILT),
            NOT_BUILT,
        ),
        code=CodeDiff(functions, removed_symbols=("finish_task_switch",)),
        verdict=Verdict.PASS,
    )
    return replace(target, **changes)


def create_passing_result(**changes):
    result = Result(
        verdict=Verdict.PASS,
        summary="5 targets, 2 of 3 hunks built",
        hunks_built=2,
        hunks_total=3,
        coverage=(EXECUTED, Coverage(CoverageLevel.BUILT), NOT_BUILT),
        kxlab="0.1.0",
        change=Change(
            "v6.12", "b", "p", "6.12.0", "ab" * 20, ("sched: inline the tail",), (), HUNKS
        ),
        targets=tuple(create_target(arch) for arch in ARCHES),
    )
    return replace(result, **changes)


PANIC = Finding(
    Kind.BOOT,
    "the kernel panicked",
    ("Kernel panic - not syncing: toy", "Call trace:"),
    Log("arm64/smoke.log", replay="qemu-system-aarch64 -M virt -kernel Image"),
)


def create_failing_result():
    """Return a result that populates every report section."""
    crashed_boot = Boot(
        "smoke",
        Outcome.CRASH,
        problems=(Diagnostic("panic", "panic", PANIC.lines),),
        tests=(TestResult("sync_core", Outcome.CRASH, "no result", ("last words",)),),
    )
    vendor_build = Build(Outcome.PASS, "gcc", dropped=("CONFIG_LOST=y",), added=("CONFIG_TTY=y",))
    targets = (
        create_target(
            "x86_64",
            accepted=(
                Finding(
                    Kind.SIZE,
                    "bytes grew by 9,000",
                    ("table +9,000",),
                    reason="the table is worth it",
                ),
            ),
            known=(Finding(Kind.WARNING, "unused variable 'old'"),),
            config_changes={"CONFIG_NEW": Sides("", "y")},
            notes=("KVM does not work here",),
            build=create_equal_sides(vendor_build),
            size=replace(
                create_size(9000),
                module_bytes=Sides(800, 864),
                modules=(Delta("toy.ko", 800, 864),),
            ),
            bench={
                "switch": create_bench(700.0, 680.0),
                "getpid": create_bench(120.0, 123.0, "call"),
            },
        ),
        create_target(
            "arm64",
            verdict=Verdict.FAIL,
            findings=(PANIC,),
            bench={},
            boots=Sides((), (crashed_boot,)),
        ),
        Target("riscv64-gcc-lean", "riscv64", missing_result_messages=("base does not build",)),
        Target("s390x-gcc-lean", "s390x", unaffected=True, verdict=Verdict.UNAFFECTED),
        Target(
            "sparc64-clang-lean",
            "sparc64",
            "clang",
            impossible="no back end",
            verdict=Verdict.IMPOSSIBLE,
        ),
    )
    return create_passing_result(
        verdict=Verdict.FAIL,
        targets=targets,
        missing_result_messages=("no result for arm-gcc-lean",),
        missing_results=(create_missing_result("run", "shard", "no result for arm-gcc-lean"),),
        policy=Policy(accept_growth="the table is worth it"),
        change=replace(create_passing_result().change, prereqs=("sparc: fix the build",)),
    )


def append_to_strings(value, text):
    """Return a copy of `value` with `text` appended to every string, including mapping keys."""
    if isinstance(value, Enum):
        return value
    if isinstance(value, str):
        return value + text
    if isinstance(value, tuple):
        return tuple(append_to_strings(item, text) for item in value)
    if isinstance(value, dict):
        return {
            append_to_strings(key, text): append_to_strings(item, text)
            for key, item in value.items()
        }
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.asdict(value)
        return replace(
            value, **{name: append_to_strings(item, text) for name, item in fields.items()}
        )
    return value


INJECTION_TEXT = (
    " EVIL \x1b[2J\x1b]0;title\x07\x9b31m\x00\u202e\uffff é\r::error::a\n::add-mask::b\n\t::stop::c"
    " ##[error]d ##vso[task.complete] @octocat @org/team #12 GH-12 org/repo#12 deadbeef :tada:"
    " https://example.org www.example.org a@example.org [x](y) ![x](y) **b** _i_ ~~s~~ $x$ &#64;me"
    " ` `` | \\| \\\n```\n````\n# title\n1. one\n---\ndiff --git a/x b/x"
    "\nAcked-by: x\nPASS: forged\n"
    "</pre></details></title></style>]]><!-- <script>alert(1)</script>"
    " \"'><img src=x onerror=f()>"
    " {{ 7*7 }} " + "w" * 90 + "::error::e"
)


def create_injected_result():
    return append_to_strings(create_failing_result(), INJECTION_TEXT)
