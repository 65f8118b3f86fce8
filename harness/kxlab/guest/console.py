"""Parses a guest's console: KTAP records from init, interleaved with the kernel log.

A test counts as crashed until its result line, and a boot as incomplete until its end record.
"""

import re
from collections.abc import Sequence

from kxlab.guest import splats
from kxlab.model.base import Outcome
from kxlab.model.records import Diagnostic, TestResult

_TIMESTAMP = re.compile(r"(?:\[ *\d+\.\d+\] ?)?(?:\[ *[TC]\d+\] ?)?")
_KTAP_RECORD = re.compile(r"(?:^|\] ?)ktap: (.*)")
_RESULT_LINE = re.compile(r"(ok|not ok) (\d{1,6}) (\S+)(?: # (.*))?")
_END_LINE = re.compile(r"# end tainted=(\w{1,20})")
# Written after a generated program during which the kernel logged something.
_PROGRAM_RECORD = re.compile(r"kxlab-program: (\S.{0,199})")
# Built-in KUnit suites run before init.
_KUNIT_SUITE_START = re.compile(r" {4}# Subtest: (\S+)")
_KUNIT_SUITE_END = re.compile(r"(not )?ok \d+ ")
_MAX_SPLATS = 20
_MAX_OUTPUT_LINES = 200


def unescape_output(text: str) -> bytes:
    return re.sub(rb"\\x([0-9a-f]{2})", lambda m: bytes([int(m[1], 16)]), text.encode())


class Console:
    def __init__(self, planned_tests: Sequence[str]) -> None:
        self.planned_tests = planned_tests
        self.results: list[TestResult] = []
        self.outputs: dict[str, bytearray] = {}
        self.facts: dict[str, str] = {}
        self.kernel_log: list[str] = []
        self._log_tests: list[str] = []  # what was running at each line of `kernel_log`
        self._program_start_index = 0
        self._kunit_suite = ""
        self.running_test = ""
        self.started = self.ended = self.crashed = False
        self._splat_count = self._taint = 0
        self._protocol_violation = ""

    def parse_line(self, raw_line: str) -> None:
        line = raw_line.rstrip("\r\n").lstrip("\r")
        if record := _KTAP_RECORD.search(line):
            self._parse_record(record[1])
            return
        line = _TIMESTAMP.sub("", line, count=1)
        self.kernel_log.append(line)
        self._record_running_test(line)
        # A scan for leaks lists every object at once, and is no sign of a kernel that is stuck.
        if splats.is_splat(line) and not splats.is_leak(line):
            self._splat_count += 1
            self.crashed |= splats.is_fatal(line) or self._splat_count > _MAX_SPLATS

    def find_problems(self) -> list[Diagnostic]:
        diagnostics = splats.find_splats(self.kernel_log, self._log_tests)
        if self._taint & splats.BAD_TAINTS and not diagnostics:
            diagnostics.append(Diagnostic("tainted", f"the kernel is tainted ({self._taint:#x})"))
        if self._protocol_violation:
            diagnostics.append(
                Diagnostic("protocol", f"unexpected result line: {self._protocol_violation[:200]}")
            )
        return diagnostics

    def create_interrupted_result(self, outcome: Outcome) -> TestResult:
        """The result of the test that was running when the guest stopped."""
        return TestResult(
            self.running_test,
            outcome,
            "it never reported",
            self._get_output_lines(self.running_test),
        )

    def _record_running_test(self, line: str) -> None:
        if suite := _KUNIT_SUITE_START.match(line):
            self._kunit_suite = f"kunit:{suite[1]}"
        elif _KUNIT_SUITE_END.match(line):
            self._kunit_suite = ""
        self._log_tests.append(self._kunit_suite or self.running_test)
        if program := _PROGRAM_RECORD.match(line):
            for index in range(self._program_start_index, len(self._log_tests)):
                self._log_tests[index] = program[1]
            self._program_start_index = len(self._log_tests)

    def _parse_record(self, text: str) -> None:
        test_number = len(self.results) + 1
        expected = (
            self.planned_tests[test_number - 1] if test_number <= len(self.planned_tests) else None
        )
        result, end = _RESULT_LINE.fullmatch(text), _END_LINE.fullmatch(text)
        if text == "KTAP version 1" and not self.started:
            return
        if text == f"1..{len(self.planned_tests)}" and not self.started:
            self.started = True
        elif self.started and expected and not self.running_test and text == f"# run {expected}":
            self.running_test, self._kunit_suite = expected, ""
            self._program_start_index = len(self.kernel_log)
            self.outputs[expected] = bytearray()
        elif self.running_test and text[:3] in ("# >", "# +"):
            self.outputs[self.running_test] += unescape_output(text[4:]) + b"\n" * (text[2] == ">")
        elif (
            self.running_test
            and result
            and (int(result[2]), result[3]) == (test_number, self.running_test)
        ):
            self._record_result(result[1] == "ok", result[4] or "")
        elif end and self.started and not expected and not self.ended:
            self.ended, self._taint = True, int(end[1]) if end[1].isdecimal() else 0
        else:
            self._protocol_violation = self._protocol_violation or text or "(empty)"

    def _record_result(self, ok: bool, directive: str) -> None:
        name, self.running_test = self.running_test, ""
        text = self.outputs[name].decode(errors="replace")
        self.facts |= dict(re.findall(r"(?m)^kxlab-fact (\S+) (.*)$", text))
        lines = self._get_output_lines(name)
        last_line = lines[-1] if lines else ""
        if not ok:
            message = (
                f"{last_line} ({directive})"
                if last_line and directive != "exit 1"
                else last_line or directive
            )
            self.results.append(TestResult(name, Outcome.FAIL, message, lines))
        elif directive == "SKIP":
            self.results.append(TestResult(name, Outcome.SKIP, last_line))
        else:
            self.results.append(TestResult(name, Outcome.PASS, "", lines))

    def _get_output_lines(self, name: str) -> tuple[str, ...]:
        lines = self.outputs[name].decode(errors="replace").splitlines()
        return tuple(x[:500] for x in lines if not x.startswith("kxlab-fact "))[-_MAX_OUTPUT_LINES:]
