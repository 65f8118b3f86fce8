"""Blaming a side for the crashes and kernel reports of programs, with scripted boots."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from kxlab.cache import Cache
from kxlab.checks import program_failures, syscalls
from kxlab.config.architecture import get_arch
from kxlab.context.kernel_pair import KernelPair
from kxlab.context.programs import search
from kxlab.context.programs.runs import Failure
from kxlab.context.target_context import CheckBlocked
from kxlab.model.base import Outcome, Record, Sides
from kxlab.model.check_record import MAIN_VARIANT
from kxlab.model.records import Boot, Build, Diagnostic
from kxlab.model.spec import TargetSpec
from support.syscall_calls import ABI, create_program

BATCH = tuple(range(10))


class Plan(Record, frozen=True):
    name: str
    program_ids: tuple[int, ...]


def create_boot(name, report_keys):
    problems = tuple(Diagnostic(key, f"WARNING: {key}") for key in report_keys)
    outcome = Outcome.FAIL if problems else Outcome.PASS
    return Boot(name, Outcome.CRASH if "panic" in report_keys else outcome, problems=problems)


@pytest.fixture
def attribute_reports(monkeypatch):
    def run_attribution(subjects, list_reports):
        """Program N has shown `subjects[N]`. `list_reports` takes a side and the program ids."""

        def run_plan(context, _, plan):
            boots = [
                create_boot(plan.name, list_reports(x, plan.program_ids))
                for x in ("base", "patched")
            ]
            context.usage.boots[plan.name] = Sides(*((boot, boot) for boot in boots))
            return Sides(*([SimpleNamespace(boot=boot)] * 2 for boot in boots))

        monkeypatch.setattr(program_failures.boots, "run_plan", run_plan)
        context = SimpleNamespace(
            check="sanitize",
            job=SimpleNamespace(arch=get_arch("x86_64"), hunks=()),
            usage=SimpleNamespace(boots={}),
            save_artifact=lambda name, _: name,
        )
        result = program_failures.attribute_failures(
            context,
            KernelPair("base", "patched"),
            SimpleNamespace(abis=[ABI]),
            [Failure(subject, key, BATCH) for key, subject in enumerate(subjects)],
            lambda _, program_ids: Plan("programs", tuple(program_ids)),
            lambda key: create_program(program_id=key),
        )
        assert context.usage.boots == {}
        return result

    return run_attribution


@pytest.mark.parametrize(
    ("sides", "expected"),
    [
        (["patched"], "findings"),
        (["base"], "fixes"),
        (["base", "patched"], "known"),
        ([], "missing_results"),
    ],
)
def test_report_is_attributed_by_the_sides_that_repeat_it(attribute_reports, sides, expected):
    result = attribute_reports(["a"], lambda side, _: ["a"] if side in sides else [])
    names = "findings", "fixes", "known", "missing_results"
    assert [name for name in names if getattr(result, name)] == [expected]


def test_finding_names_its_program(attribute_reports):
    [finding] = attribute_reports(["a"], lambda side, _: ["a"] * (side == "patched")).findings
    assert finding.check == "sanitize"
    assert finding.lines[-1] == "program: sanitize-program-0.c"


@pytest.mark.parametrize("shared_reports", [[], ["old"]])
def test_report_that_needs_earlier_programs_is_a_finding(attribute_reports, shared_reports):
    def list_reports(side, program_ids):
        return shared_reports + ["new"] * ((side, program_ids) == ("patched", BATCH))

    assert [x.message for x in attribute_reports(["new"], list_reports).findings] == [
        "WARNING: new"
    ]


def test_known_report_is_no_repeat_of_another(attribute_reports):
    [missing_result] = attribute_reports(["new"], lambda *_: ["old"]).missing_results
    assert missing_result.message == "a kernel failure did not repeat: new"
    assert not missing_result.secondary


def test_many_known_reports_hide_no_new_one(attribute_reports):
    subjects = "abcdefgh"

    def list_reports(side, program_ids):
        return [subjects[x] for x in program_ids if side == "patched" or subjects[x] != "h"]

    result = attribute_reports(subjects, list_reports)
    assert (len(result.known), [x.message for x in result.findings]) == (7, ["WARNING: h"])


def test_reports_beyond_the_limit_outlast_accepted_findings(attribute_reports):
    subjects = "abcdefgh"
    result = attribute_reports(
        subjects, lambda side, ids: [subjects[x] for x in ids if side == "patched"]
    )
    assert len(result.findings) == 6
    assert [(x.key, x.secondary) for x in result.missing_results] == [
        ("sanitize:g", True),
        ("sanitize:h", True),
    ]


def test_report_after_a_crash_of_base_is_not_known(attribute_reports):
    result = attribute_reports(["new"], lambda side, _: ["panic" if side == "base" else "new"])
    assert [x.message for x in result.missing_results] == ["WARNING: new"]
    assert result.known == ()


def test_second_report_from_one_function_is_not_shared():
    failure = Failure("WARNING in f", 1, BATCH)
    assert syscalls._drop_shared(Sides([failure], [failure])) == []
    assert syscalls._drop_shared(Sides([failure], [failure] * 2))


@pytest.mark.parametrize(
    ("failures", "expected_count"), [((), 1), ((Failure("timeout", 1, BATCH),), 2)]
)
def test_search_with_a_failure_is_shared_only_within_a_run(
    monkeypatch, tmp_path, failures, expected_count
):
    batches = []

    def run_batch(self, programs):
        batches.append(programs)
        self._result = replace(self._result, failures=failures)

    monkeypatch.setattr(search._Search, "_run_batch", run_batch)
    monkeypatch.setattr(search.qemu, "get_version", lambda _: (7, 2))
    monkeypatch.setattr(search.runs, "create_program_plan", lambda *_: "plan")
    source, kernel = SimpleNamespace(id="source"), SimpleNamespace(key="kernel")
    job = SimpleNamespace(arch=get_arch("x86_64"), hunks=(), sources=Sides(source, source))
    corpus = SimpleNamespace(key="corpus", encoded_programs={}, abis=[ABI])
    for _ in range(2):
        with Cache(tmp_path) as store:
            host = SimpleNamespace(
                cache=store,
                guest_runner=SimpleNamespace(source_digest=""),
                source_store=SimpleNamespace(read_text=lambda *_: ""),
            )
            context = SimpleNamespace(job=job, host=host)
            for _ in ("syscalls", "sanitize"):
                result = search.search_programs(context, KernelPair(kernel, kernel), corpus)
                assert result.failures == failures
    assert len(batches) == expected_count


def create_unbuildable_context(monkeypatch, is_implicit):
    def build_kernels(_):
        raise CheckBlocked("patched does not build")

    monkeypatch.setattr(program_failures.builds, "build_kernels", build_kernels)
    failed_builds = Sides(Build(Outcome.FAIL), Build(Outcome.FAIL))
    return SimpleNamespace(
        check="syscalls",
        job=SimpleNamespace(spec=TargetSpec("x86_64", profile="wide"), is_implicit=is_implicit),
        usage=SimpleNamespace(builds={MAIN_VARIANT: failed_builds}),
        add_note=lambda _: None,
    )


def test_a_config_that_kxlab_chose_is_dropped_if_neither_side_builds(monkeypatch):
    context = create_unbuildable_context(monkeypatch, is_implicit=True)
    assert program_failures.build_chosen_kernels(context) is None
    assert context.usage.builds == {}


def test_a_wide_profile_that_the_user_chose_is_not_dropped(monkeypatch):
    context = create_unbuildable_context(monkeypatch, is_implicit=False)
    with pytest.raises(CheckBlocked):
        program_failures.build_chosen_kernels(context)
    assert MAIN_VARIANT in context.usage.builds
