"""Evaluates the builds and boots that a check used, in the same way for every check.

Their failures have the same keys whichever check encountered them, and so are reported once.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from kxlab.analysis import boot_comparison
from kxlab.analysis.boot_comparison import Blame
from kxlab.checks.boot import BootCheck
from kxlab.checks.compile import CompileCheck
from kxlab.checks.compile.kernels import create_findings
from kxlab.model.base import Outcome, Sides
from kxlab.model.change import Hunk
from kxlab.model.diagnostic_matching import find_new_diagnostics, select_on_added_lines
from kxlab.model.findings import CheckResult, Kind, create_missing_result, make_key
from kxlab.model.records import Boot, Build, Diagnostic
from kxlab.workloads.smoke import COUNT_PLAN, SMOKE_PLAN


def evaluate_builds(
    variant: str, builds: Sides[Build | None], hunks: Sequence[Hunk]
) -> CheckResult:
    base, patched = builds.base, builds.patched
    if not (base and patched):
        return CheckResult()
    suffix = " with the further options that were asked for" if variant else ""

    def report_missing(subject: str, message: str, base_fails: bool = False) -> CheckResult:
        subject = f"{variant}-{subject}" if variant else subject
        missing_result = create_missing_result(
            CompileCheck.name, subject, message + suffix, base_fails=base_fails
        )
        return CheckResult(missing_results=(missing_result,))

    if base.outcome is not Outcome.PASS:
        base_errors = create_findings(Kind.BUILD, base.errors, base.log)
        if patched.outcome is Outcome.PASS:
            return CheckResult(fixes=base_errors)
        new_errors, undecided_errors = _partition_new_errors(base, patched, hunks)
        result = report_missing("base-build", "base does not build", not undecided_errors)
        findings = create_findings(Kind.BUILD, new_errors, patched.log)
        return replace(result, findings=findings, known=base_errors)
    if patched.outcome is Outcome.FAIL:
        return CheckResult(findings=create_findings(Kind.BUILD, patched.errors, patched.log))
    if dropped := [option for option in patched.dropped if option not in base.dropped]:
        return report_missing("config", f"only the patched side dropped {', '.join(dropped)}")
    return CheckResult()


def _partition_new_errors(
    base: Build, patched: Build, hunks: Sequence[Hunk]
) -> tuple[list[Diagnostic], list[Diagnostic]]:
    """The errors that `base` lacks: those that the patch caused, and those that it may reveal.

    Both builds failed under `make -k`, so `patched` reaches further only if it fixes an error.
    """
    new_errors = find_new_diagnostics(base.errors, patched.errors, hunks)
    if len(patched.errors) - len(new_errors) == len(base.errors):
        return new_errors, []
    caused_errors = select_on_added_lines(new_errors, hunks)
    return caused_errors, [error for error in new_errors if error not in caused_errors]


def evaluate_boots(
    check: str, plan_name: str, boots: Sides[tuple[Boot, ...]], hunks: Sequence[Hunk]
) -> Iterable[CheckResult]:
    for failure in boot_comparison.compare_boots(boots, hunks):
        is_shared = failure.finding.kind is Kind.BOOT or plan_name in (SMOKE_PLAN, COUNT_PLAN)
        owner = BootCheck.name if is_shared else check
        finding = replace(failure.finding, check=owner, key=make_key(owner, failure.subject))
        if failure.blame is Blame.PATCH:
            yield CheckResult(findings=(finding,))
        elif failure.blame is Blame.REPORT:
            # Accepting the report must not hide the test's failure.
            missing_result = create_missing_result(
                owner, failure.subject, finding.message, secondary=True
            )
            yield CheckResult(missing_results=(missing_result,))
        elif failure.blame is Blame.FIXED:
            yield CheckResult(fixes=(finding,))
        elif failure.blame is Blame.BASE:
            yield CheckResult(known=(finding,))
        else:
            prefix = "base is broken too: " if failure.blame is Blame.BOTH else ""
            missing_result = create_missing_result(
                owner, failure.subject, prefix + finding.message, base_fails=failure.is_on_base
            )
            yield CheckResult(known=(finding,), missing_results=(missing_result,))
