"""Compiles and boots each kind of test. Each side compiles against its own tree."""

from collections.abc import Iterable

from msgspec.structs import replace

from kxlab.build import logs
from kxlab.context import boots, builds
from kxlab.context.kernel_pair import BootEnvironment, KernelPair
from kxlab.context.target_context import TargetContext
from kxlab.errors import KxlabError
from kxlab.guest import layout
from kxlab.guest.plan import MACHINE_STEP, BootPlan, ExecutionMode, TestStep
from kxlab.guest.session import BootArtifacts
from kxlab.guest.userland_compiler import CompilationResult, UserlandCompiler
from kxlab.model.base import Log, Outcome, Record, Sides
from kxlab.model.records import Diagnostic
from kxlab.rootfs import RootSpec
from kxlab.workloads import kselftest, requirements, user_tests
from kxlab.workloads.options import get_idle_timeout


class CompileFailure(Record, frozen=True):
    """A test that compiles against base's tree only."""

    test: str
    errors: tuple[Diagnostic, ...]
    log: Log


def run_user_tests(context: TargetContext, main_kernels: KernelPair) -> list[CompileFailure]:
    job, tests = context.job, context.job.options.tests
    only_c = all(map(user_tests.is_c_file, tests))
    if requirements.needs_userland_kernel(job.options, job.arch):
        environment = boots.create_userland_environment(context)
    else:
        root = job.options.root if only_c else requirements.add_shell(job.options.root)
        environment = boots.create_environment(context, main_kernels, root)
    kernels, failures = environment.kernels, []
    files: Sides[dict[str, bytes]] = Sides({}, {})
    steps = []
    for name, data in tests.items():
        label = user_tests.get_label(name)
        path = f"tests/{label}"
        if not user_tests.is_c_file(name):
            files.base[path] = files.patched[path] = user_tests.normalize_script(name, data)
        else:
            context.report_progress("compiling tests", name)
            base, patched = (
                UserlandCompiler(kernel, context.host.builder).compile_program(label, data)
                for kernel in (kernels.reference, kernels.patched)
            )
            if not patched.ok:
                with context.catch_missing_result(f"test:{label}"):
                    failures.append(describe_compile_failure(context, name, base, patched))
                continue
            # A test of a new interface compiles only with the patch. Base runs that program.
            files.base[path] = (base if base.ok else patched).files["program"]
            files.patched[path] = patched.files["program"]
        steps.append(TestStep(f"test:{label}", f"/kxlab/{path}", is_user_test=True))
    if steps:
        plan = replace(_create_test_plan(environment, "tests"), steps=(MACHINE_STEP, *steps))
        # The plugin identifies kernel code by address, and on some machines a shell overlaps it.
        elf = context.load_symbols(kernels.patched).elf
        is_traceable = only_c or not layout.overlaps_user_programs(elf)
        plan = replace(plan, trace=plan.trace and is_traceable)
        plans = Sides(
            replace(plan, files=frozendict(files.base)),
            replace(plan, files=frozendict(files.patched)),
        )
        runs = boots.run_plan(context, environment, plans).patched
        if plan.trace:
            context.measure_coverage(kernels, runs)
    return failures


def run_kselftests(context: TargetContext, name: str) -> list[CompileFailure]:
    environment = boots.create_userland_environment(context)
    kernels, builder = environment.kernels, context.host.builder
    collection, title = kselftest.get_collection(name), f"kselftest {name}"
    option = collection.required_option
    if option and all(kernel.config.get(option) != "y" for _, kernel in kernels.list_sides()):
        context.add_note(f"{title} did not run: this kernel does not offer CONFIG_{option} here")
        return []
    context.report_progress("compiling tests", title)
    compiled = {
        side: UserlandCompiler(kernel, builder).compile_selftests(collection.directory)
        for side, kernel in kernels.list_sides()
        if kselftest.has_collection(context.host.source_store, kernel.source, name)
    }
    if "patched" not in compiled:
        raise KxlabError(f"the patch removes {title}, so nothing ran")
    base, patched = compiled.get("base", CompilationResult()), compiled["patched"]
    if not patched.ok:
        return [describe_compile_failure(context, title, base, patched)]
    for test in sorted(collection.excluded_tests.keys() & patched.tests):
        context.add_note(f"{title} leaves out {test}: {collection.excluded_tests[test]}")
    if removed := sorted({*base.tests} - {*patched.tests}):
        context.add_note(f"the patch removes {', '.join(removed)} from {title}")
    if collection.needs_icount:
        # Plain QEMU, since a share from the host would bring the host's delays back in.
        root_spec = requirements.add_shell(context.job.options.root)
        plan = replace(environment.plan, cpus=1, mode=ExecutionMode.COUNT, runner="qemu")
        environment = BootEnvironment(
            kernels, boots.create_environment(context, kernels, root_spec).root, plan
        )
    plan = _create_test_plan(environment, f"kselftest-{name.replace('/', '-')}")
    plan = replace(plan, files=UserlandCompiler(kernels.reference, builder).read_libraries())
    plans = Sides(
        kselftest.add_collection(plan, name, base), kselftest.add_collection(plan, name, patched)
    )
    runs = boots.run_plan(context, environment, plans).patched
    _require_results(title, runs, "Its tests may need --config.")
    return []


def run_kunit_suite(context: TargetContext, name: str) -> None:
    """A suite runs while the kernel starts, so the user's root and runner have no part in it."""
    job = context.job
    kernels = builds.build_kernels(context, job.get_userland_options(context.host.source_store))
    environment = boots.create_environment(context, kernels, RootSpec())
    plan = replace(
        _create_test_plan(environment, f"kunit-{name}"),
        steps=(MACHINE_STEP,),
        append=f"{job.options.append} kunit.enable=1 kunit.filter_glob={name}",
        kunit_suite=name,
        trace=False,
    )
    runs = boots.run_plan(context, environment, plan).patched
    _require_results(
        f"KUnit suite {name}", runs, "Add the options that it depends on with --config."
    )


def _create_test_plan(environment: BootEnvironment, name: str) -> BootPlan:
    """A test may spin, which under -icount starves the other CPU, and may be silent for long."""
    plan = environment.plan
    mode = ExecutionMode.EMULATE if plan.cpus > 1 else plan.mode
    return replace(plan, name=name, mode=mode, idle_timeout=get_idle_timeout())


def describe_compile_failure(
    context: TargetContext, name: str, base: CompilationResult, patched: CompilationResult
) -> CompileFailure:
    """Raises KxlabError if `base` failed too."""
    log_path = context.save_artifact(
        f"patched-compile-{user_tests.get_label(name)}.log", patched.log
    )
    errors = tuple(logs.parse_errors(patched.log))
    if not base.ok:
        raise KxlabError(
            f"{name} compiles on neither side: {errors[0].message}", f"The log is {log_path}."
        )
    return CompileFailure(name, errors, Log(log_path))


def _require_results(title: str, runs: Iterable[BootArtifacts], hint: str) -> None:
    for run in runs:
        tests = [test for test in run.boot.tests if test.name != MACHINE_STEP.name]
        # A program that exits with 0 after skipping each of its tests has tested nothing.
        parents = {t.name[:index] for t in tests for index, c in enumerate(t.name) if c == "/"}
        has_passed = any(t.outcome is Outcome.PASS and t.name not in parents for t in tests)
        if has_passed or run.boot.outcome is not Outcome.PASS:
            return
    raise KxlabError(f"{title} ran no test", hint)
