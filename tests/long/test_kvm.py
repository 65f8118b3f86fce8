"""kxlab under a real KVM, which runs inside an emulated machine: see support/nested_kvm.py."""

import os

import pytest

from kxlab.model.base import Outcome
from kxlab.model.result import load_result
from kxlab.model.timing import Platform, TimingVerdict
from support import kernels, nested_kvm

# The emulated CPUs are not KVM's, so only a KVM boot hangs.
HANG_EDIT = kernels.insert_before(
    "void __init sched_init(void)\n",
    """static int __init kxlab_hang(void)
{
#ifdef CONFIG_X86
\twhile (cpuid_ebx(0x40000000) == 0x4b4d564b)
#else
\twhile (read_cpuid_part_number() != ARM_CPU_PART_CORTEX_A57)
#endif
\t\tschedule_timeout_uninterruptible(HZ);
\treturn 0;
}
late_initcall(kxlab_hang);

""",
)
NOP_EDIT = kernels.insert_in_switch('\tasm volatile("nop");\n')
BOOT_COUNT = 3
MAX_ATTEMPTS = 4

# It reads rdtsc or cntvct_el0. switch-tail does too, but needs 100 switches between two timer
# ticks, for which a nested guest is too slow.
COUNTER_BENCHMARK = """#include "guest.h"
#include "timed.h"

TEST(bench_counter, "counter")
{
\tuint64_t start = arch_counter();

\tfor (int i = 0; i < 100; i++)
\t\tgetppid();
\tdouble ticks = (double)(arch_counter() - start) / 100;

\tif (get_parameter("KXLAB_TIMED", 0)) {
\t\ttimed_report("counter", "call", "ticks", ticks);
\t\treturn;
\t}
\treport_fact("bench.counter.instructions", "%.1f", ticks / calibrate_counter());
\tcounting_end("counter", "call");
}
"""


@pytest.fixture(scope="module", params=nested_kvm.OUTER_MACHINES)
def arch(request):
    return request.param


@pytest.fixture(scope="module")
def qemu_directory(tmp_path_factory, arch):
    directory = tmp_path_factory.mktemp(arch) / "qemu"
    nested_kvm.install_launcher(directory, arch)
    return directory


def has_emulator_fault(target):
    """Under QEMU 7.2's emulated SVM, a few boots of any kernel end in a double fault on entry."""
    return any("double fault" in missing.message for missing in target.missing_results)


@pytest.fixture
def run_kxlab(tmp_path, arch, qemu_directory):
    def run_kxlab(*arguments, edit=NOP_EDIT, qemu_directory=qemu_directory):
        """Return the exit status, and the only target."""
        patch = kernels.write_patch(tmp_path / "change.patch", edit)
        for _ in range(MAX_ATTEMPTS):
            completed = nested_kvm.run_kxlab(
                *arguments,
                *("--arch", arch, "--patch", patch, "--out", tmp_path / "out"),
                cwd=tmp_path,
                env=os.environ | {"KXLAB_QEMU_DIR": str(qemu_directory)},
            )
            [target] = load_result(tmp_path / "out").targets
            assert edit is HANG_EDIT or not target.findings
            if not has_emulator_fault(target):
                break
        return completed.returncode, target

    return run_kxlab


def list_kvm_boots(boots):
    return [boot for boot in boots if boot.accel == "kvm"]


def test_kvm_is_detected_and_passes_the_smoke_tests(run_kxlab):
    status, target = run_kxlab("run", "--check", "boot")
    assert status == 0
    for _, boots in target.boots.items():
        [kvm_boot] = list_kvm_boots(boots)
        [emulated_boot] = [boot for boot in boots if boot.name == "smoke"]
        assert (kvm_boot.outcome, kvm_boot.cpus) == (Outcome.PASS, 2)
        assert [(test.name, test.outcome) for test in kvm_boot.tests] == [
            (test.name, test.outcome) for test in emulated_boot.tests
        ]


def test_a_host_without_kvm_falls_back_to_emulation(run_kxlab, tmp_path, arch):
    nested_kvm.install_launcher(tmp_path / "qemu", arch, has_kvm=False)
    status, target = run_kxlab("run", "--check", "boot", qemu_directory=tmp_path / "qemu")
    assert status == 0
    assert {boot.accel for boot in target.boots.patched} == {"tcg"}


def test_a_hang_that_occurs_only_under_kvm_fails_the_run(run_kxlab):
    status, target = run_kxlab("run", "--check", "boot", edit=HANG_EDIT)
    assert status == 1
    assert "the guest hung" in target.findings[0].message
    assert {(boot.accel, boot.outcome) for boot in target.boots.patched} == {
        ("tcg", Outcome.PASS),
        ("kvm", Outcome.TIMEOUT),
    }
    assert Outcome.PASS in {boot.outcome for boot in list_kvm_boots(target.boots.base)}


@pytest.mark.parametrize(("benchmark", "scale"), [("switch", "ns"), ("counter.c", "ticks")])
def test_a_benchmark_is_timed(run_kxlab, tmp_path, benchmark, scale):
    """The values depend on the host's load, so the sides are not compared."""
    (tmp_path / "counter.c").write_text(COUNTER_BENCHMARK)
    status, target = run_kxlab("bench", benchmark, "--timed", "--boots", str(BOOT_COUNT))
    assert status == 0
    timing = target.timed[benchmark.removesuffix(".c")]
    assert (timing.platform, timing.scale) == (Platform.KVM, scale)
    assert timing.verdict is not TimingVerdict.NO_RESULT
    for _, samples in timing.time.samples.items():
        assert len(samples) == BOOT_COUNT
        assert min(samples) > 0


def test_virtme_ng_boots_under_kvm(run_kxlab):
    status, target = run_kxlab("run", "--check", "boot", "--runner", "virtme-ng")
    assert status == 0
    [boot] = [boot for boot in list_kvm_boots(target.boots.patched) if boot.name != "kvm"]
    assert (boot.name, boot.outcome) == ("virtme-ng-kvm", Outcome.PASS)
    assert boot.runner.startswith("virtme-ng ")
