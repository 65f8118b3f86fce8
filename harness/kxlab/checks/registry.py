"""Every check, in the order of the reports. Adding a check is one line here."""

from pkgutil import resolve_name
from typing import Any

from kxlab.checks.protocol import Check

_CHECK_CLASSES = (
    "kxlab.checks.compile:CompileCheck",
    "kxlab.checks.series:SeriesCheck",
    "kxlab.checks.boot:BootCheck",
    "kxlab.checks.size:SizeCheck",
    "kxlab.checks.bench:BenchCheck",
    "kxlab.checks.syscalls:SyscallsCheck",
    "kxlab.checks.sanitize:SanitizeCheck",
    "kxlab.checks.tests:TestsCheck",
)

CHECKS: dict[str, Check[Any]] = {cls.name: cls() for cls in map(resolve_name, _CHECK_CLASSES)}
