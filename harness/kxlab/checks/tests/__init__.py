"""`tests`: the tree's own tests of the changed code, and the user's tests, still pass."""

from collections.abc import Sequence

from kxlab.checks.protocol import GuestCheck, PlanningContext
from kxlab.checks.tests import picked, picked_kselftests, picked_kunit, runners
from kxlab.checks.wide_targets import WIDE_PROFILE, select_wide_targets
from kxlab.context import boots
from kxlab.context.builds import TargetUnaffected
from kxlab.context.target_context import TargetContext
from kxlab.model.base import Record
from kxlab.model.findings import CheckResult, CheckStatus, Kind, create_finding
from kxlab.model.policy import Policy
from kxlab.model.spec import TargetSpec


class TestsEvidence(Record, frozen=True):
    """The tests' results are evaluated from the context's log of boots, as for every check."""

    compile_failures: tuple[runners.CompileFailure, ...]
    regressions: tuple[picked.TestRegression, ...] = ()
    is_idle: bool = False  # the user named no test, and no picked test ran any of the change


class TestsCheck(GuestCheck[TestsEvidence]):
    name = "tests"
    evidence_type = TestsEvidence

    def select_targets(self, context: PlanningContext) -> Sequence[TargetSpec]:
        user_targets = super().select_targets(context) if context.options.has_tests else ()
        return list(dict.fromkeys([*user_targets, *select_wide_targets(context)]))

    def collect_evidence(self, context: TargetContext) -> TestsEvidence:
        job, results = context.job, picked.PickedResults()
        if job.changes_only_prose:
            raise TargetUnaffected
        if job.options.has_tests:
            results.compile_failures += _run_requested_tests(context)
        if job.spec.profile == WIDE_PROFILE:
            with picked.drop_on_error(context, "the KUnit suites"):
                picked_kunit.run_suites(context, results)
            with picked.drop_on_error(context, "the kselftests"):
                picked_kselftests.run_programs(context, results)
        return TestsEvidence(
            tuple(results.compile_failures),
            tuple(results.regressions),
            is_idle=not (job.options.has_tests or results.has_reached_change),
        )

    def evaluate_target(self, evidence: TestsEvidence, policy: Policy) -> CheckResult:
        findings = [
            create_finding(
                self.name,
                f"{failure.test} {error.key}",
                Kind.BUILD,
                f"{failure.test} no longer compiles: {error.message}",
                error.lines,
                failure.log,
            )
            for failure in evidence.compile_failures
            for error in failure.errors
        ]
        for regression in evidence.regressions:
            finding = regression.finding
            message = f"{finding.message} (base's version of the test passes on base)"
            findings.append(
                create_finding(
                    self.name, regression.subject, Kind.TEST, message, finding.lines, finding.log
                )
            )
        status = CheckStatus.NOT_REACHED if evidence.is_idle else CheckStatus.PASS
        return CheckResult(status=status, findings=tuple(findings))


def _run_requested_tests(context: TargetContext) -> list[runners.CompileFailure]:
    options, failures = context.job.options, []
    kernels = boots.require_clean_boot(context)
    if options.tests:
        with context.catch_missing_result("user-tests"):
            failures += runners.run_user_tests(context, kernels)
    for name in options.kselftests:
        with context.catch_missing_result(f"kselftest:{name}"):
            failures += runners.run_kselftests(context, name)
    for name in options.kunit:
        with context.catch_missing_result(f"kunit:{name}"):
            runners.run_kunit_suite(context, name)
    return failures
