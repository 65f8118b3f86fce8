"""What was measured on the two sides of a target."""

from collections.abc import Mapping, Sequence
from enum import StrEnum

import msgspec
from msgspec.structs import replace

from kxlab.model.base import Record, Sides
from kxlab.model.change import Hunk

# The benchmarks that every run counts, whatever the patch touches.
SWITCH_BENCHMARKS = ("switch", "switch-pipe", "switch-idle", "switch-thread")


class Delta(Record, frozen=True):
    """The size in bytes of a section, object, symbol or module; 0 on a side that lacks it."""

    name: str
    base: int
    patched: int

    @property
    def growth(self) -> int:
        return self.patched - self.base


class Size(Record, frozen=True):
    """Lists hold only what changed, largest change first."""

    bytes: Sides[int]  # code and data, strings included; link padding, bss and kallsyms apart
    image: Sides[int]  # the boot image's file size
    bss: Sides[int]
    percpu: Sides[int]  # also part of `bytes`
    kallsyms: Sides[int]
    padding: Sides[int]
    sections: tuple[Delta, ...] = ()
    objects: tuple[Delta, ...] = ()
    symbols: tuple[Delta, ...] = ()
    module_bytes: Sides[int] | None = None  # all modules together; None if there are none
    modules: tuple[Delta, ...] = ()
    functions: dict[str, Sides[int]] = {}  # with their clones


class Profile(Record, frozen=True):
    """The distribution of a benchmark's kernel instructions."""

    functions: dict[str, float]  # instructions per operation, by the symbol that holds them
    calls: float  # function entries per operation, tail calls and exceptions included
    taken_branches: float  # per operation
    icache_lines: int  # distinct 64-byte lines
    pages: int  # distinct pages of code


class CacheGeometry(Record, frozen=True):
    """The parameters of the simulated instruction cache."""

    size: int = 32 * 1024
    ways: int = 8
    line: int = 64


class CacheStatistics(Record, frozen=True):
    """Instruction cache statistics of a benchmark's kernel or user code, on one side."""

    instructions: float  # per operation
    lines: int  # distinct cache lines
    misses: tuple[float, ...]  # per operation: as linked, and then for each other placement

    @property
    def mean(self) -> float:
        return sum(self.misses) / len(self.misses)


class Trend(StrEnum):
    """Whether every placement of patched misses more, or less, than every one of base."""

    MORE = "more"
    FEWER = "fewer"
    WITHIN_SPREAD = "within-spread"


class CacheComparison(Record, frozen=True):
    sides: Sides[CacheStatistics]
    trend: Trend


class Simulation(Record, frozen=True):
    """Misses in a model of a level-1 instruction cache. They are not measured ones."""

    geometry: CacheGeometry
    kernel: CacheComparison
    user: CacheComparison


class FunctionCount(Record, frozen=True):
    """A function's part of a count that moved."""

    name: str
    instructions: Sides[float]  # per operation
    is_changed: bool  # its machine code differs
    inlined: tuple[str, ...] = ()  # the functions that the patch edits and this one has inlined

    @property
    def growth(self) -> float:
        return self.instructions.patched - self.instructions.base

    @property
    def description(self) -> str:
        origin = "changed by the patch" if self.is_changed else "same code"
        if self.inlined:
            origin += f", inlines {', '.join(self.inlined)}"
        return f"{self.name} {self.growth:+,.1f} ({origin})"


class Bench(Record, frozen=True):
    """Counts under emulation, per operation. They are not times."""

    instructions: Sides[float]  # by the QEMU plugin, kernel and user
    unit: str = "switch"
    counter: Sides[float] | None = None  # the same, by the guest's own counter
    profile: Sides[Profile] | None = None
    benchmark: str = ""  # the requested benchmark that produced this result, if any
    build: str = ""  # what its kernels have beyond the sized ones: "options", "a probe"
    simulation: Simulation | None = None
    figures: dict[str, Sides[float]] = {}  # further counts per operation, such as IPIs
    covered: bool = False  # what it executed is in the target's coverage, under its name
    # False: the operations vary, and the difference of `instructions` is a bound of the change.
    is_exact: bool = True
    functions: tuple[FunctionCount, ...] = ()  # those that moved, the largest difference first

    @property
    def growth(self) -> float:
        return self.instructions.patched - self.instructions.base


class HookStatus(StrEnum):
    PROVED = "proved"  # it executed when expected
    GUARD_ONLY = "guard-only"  # its guard ran; the emulated processor cannot reach its body
    ABSENT = "absent"  # there is no such hook here
    FAILED = "failed"
    UNSEEN = "unseen"  # the boot recorded no evidence


class HookResult(Record, frozen=True):
    status: HookStatus = msgspec.field(name="proof")
    message: str


class Hook(Record, frozen=True):
    name: str  # such as "sync_core.switch"
    evidence: Sides[HookResult]


class CoverageLevel(StrEnum):
    EXEMPT = "exempt"
    NOT_BUILT = "not-built"
    BUILT = "built"
    EXECUTED = "executed"


class Coverage(Record, frozen=True):
    """The coverage of one hunk on one target."""

    level: CoverageLevel = msgspec.field(name="reach")
    reason: str = ""  # for NOT_BUILT, what would build it; for BUILT, why it did not run
    workloads: tuple[str, ...] = ()  # for EXECUTED, where: "boot", a test or a benchmark
    is_buildable: bool = True  # False if no valid config builds it
    required_arch: str = ""  # for NOT_BUILT, the other architecture that the code belongs to
    required_options: tuple[str, ...] = ()  # for NOT_BUILT, if enabling these would build it


def require_arch(name: str) -> Coverage:
    return Coverage(CoverageLevel.NOT_BUILT, f"needs --arch {name}", required_arch=name)


def require_settings(settings: Mapping[str, str]) -> Coverage:
    """The coverage of a hunk that is built only with the option values `settings`."""
    options = tuple(f"CONFIG_{name}={value}".removesuffix("=y") for name, value in settings.items())
    return Coverage(
        CoverageLevel.NOT_BUILT,
        f"needs {', '.join(options)}",
        required_options=options if set(settings.values()) == {"y"} else (),
    )


class FunctionChange(Record, frozen=True):
    """A function whose code differs. Its clones, such as `.isra.0`, count as part of it."""

    name: str
    size: Sides[int]  # 0 where it has no symbol
    section: Sides[str]
    inlined_into: tuple[str, ...] = ()  # callers that hold a copy now and did not on base
    outlined_from: tuple[str, ...] = ()  # callers that held a copy on base and call it now
    calls_gained: tuple[str, ...] = ()
    calls_lost: tuple[str, ...] = ()
    asm: tuple[str, ...] = ()  # a unified diff; empty past the limit on a result's size


class CodeDiff(Record, frozen=True):
    functions: tuple[FunctionChange, ...] = ()  # largest size change first
    # Symbols that tracing tools can no longer attach to.
    removed_symbols: tuple[str, ...] = msgspec.field(name="vanished", default=())
    added_symbols: tuple[str, ...] = msgspec.field(name="new", default=())


def extract_mitigations(facts: Mapping[str, str]) -> dict[str, str]:
    """The guest's mitigation status by vulnerability, without those that do not affect it."""
    prefix = "vulnerability."
    return {
        key.removeprefix(prefix): value for key, value in facts.items() if key.startswith(prefix)
    }


def merge_coverage(
    hunks: Sequence[Hunk], measurements: Sequence[Sequence[Coverage]]
) -> tuple[Coverage, ...]:
    """For each hunk, the highest level in `measurements`, with the union of their workloads."""
    ranks = [
        CoverageLevel.NOT_BUILT,
        CoverageLevel.BUILT,
        CoverageLevel.EXECUTED,
        CoverageLevel.EXEMPT,
    ]
    merged = []
    for index, hunk in enumerate(hunks):
        candidates = [each[index] for each in reversed(measurements) if len(each) == len(hunks)]
        best = max(
            candidates,
            # Prefer a proof, then the reason from the architecture that the file belongs to.
            key=lambda each: (
                ranks.index(each.level),
                not each.is_buildable,
                bool(each.reason),
                not each.required_arch,
            ),
            default=Coverage(CoverageLevel.NOT_BUILT, "no target finished building"),
        )
        workloads = tuple(sorted({name for each in candidates for name in each.workloads}))
        merged.append(
            Coverage(CoverageLevel.EXEMPT) if hunk.exempt else replace(best, workloads=workloads)
        )
    return tuple(merged)
