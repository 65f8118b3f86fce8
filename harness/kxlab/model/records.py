"""What builds and boots recorded."""

from typing import Annotated

import msgspec

from kxlab.model.base import Log, Outcome, Record

# These are read from files and become parts of gdb commands.
type _RegisterName = Annotated[str, msgspec.Meta(pattern=r"^\w+\Z")]
type _HexValue = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]+\Z")]


class Diagnostic(Record, frozen=True):
    """A warning or an error in a build log or a kernel log."""

    key: str  # equal in any revision: no line numbers, addresses, PIDs or CPU numbers
    message: str
    lines: tuple[str, ...] = ()  # the relevant lines of the log
    path: str = ""  # the source file, if the log names one
    line: int = 0  # the line number in `path`
    function: str = ""  # if the log names one; in a kernel log, the symbol of its site
    offset: int = 0  # of a WARN, a bad access or a leaked allocation in `function`, in bytes
    test: str = ""  # the test or generated program that was running; empty during the boot
    other_tests: tuple[str, ...] = ()  # those in which it recurred
    # Of an oops, the registers that may hold the bad pointer.
    registers: frozendict[_RegisterName, _HexValue] = frozendict()

    @property
    def site(self) -> tuple[str, str, int, int]:
        """What distinguishes this diagnostic from the others of the same kernel image."""
        if self.line:
            return self.key, self.path, self.line, 0
        return self.key, self.function, 0, self.offset


class Build(Record, frozen=True):
    outcome: Outcome
    compiler: str = ""  # the first line of its --version
    seconds: float = 0
    log: Log = Log()
    errors: tuple[Diagnostic, ...] = ()
    warnings: tuple[Diagnostic, ...] = ()  # of the whole kernel, however little was rebuilt
    dropped: tuple[str, ...] = ()  # requested options that Kconfig did not keep
    added: tuple[str, ...] = ()  # options that kxlab added to the user's config for booting
    # The kbuild output, in the cache of the machine that built it.
    output_directory: str = msgspec.field(name="folder", default="")


class TestResult(Record, frozen=True):
    __test__ = False

    name: str
    outcome: Outcome
    message: str = ""
    output: tuple[str, ...] = ()


class Boot(Record, frozen=True):
    """One attempt at a plan of tests. Attempts at the same plan share a name."""

    name: str  # smoke, count, kvm, ...
    outcome: Outcome
    runner: str = ""  # such as "QEMU 7.2.19"
    accel: str = "tcg"
    cpus: int = 1
    seconds: float = 0
    log: Log = Log()
    problems: tuple[Diagnostic, ...] = ()  # panics, warnings, hangs, missing results
    tests: tuple[TestResult, ...] = ()
    facts: dict[str, str] = {}  # reported by the guest, such as "vulnerability.meltdown"
