"""The test steps that a guest runs, and the parameters of its virtual machine."""

from enum import StrEnum

from kxlab.config.architecture import Arch
from kxlab.model.base import Record
from kxlab.model.measures import SWITCH_BENCHMARKS


class ExecutionMode(StrEnum):
    COUNT = "count"  # emulated, with a clock derived from the instruction count: deterministic
    EMULATE = "emulate"  # emulated, on the host's clock
    KVM = "kvm"


class TestStep(Record, frozen=True):
    __test__ = False

    name: str  # without spaces or "="
    program: str = ""  # a path in the guest; empty for a built-in test
    is_user_test: bool = False  # if it crashes the guest, the next step still gets a boot
    emits_tap: bool = False  # its output contains TAP results of test cases


class BootPlan(Record, frozen=True):
    name: str
    steps: tuple[TestStep, ...]
    cpus: int = 1
    mode: ExecutionMode = ExecutionMode.COUNT
    icount_shift: int = 4  # under COUNT, an instruction takes 2^icount_shift ns
    trace: bool = True  # load the plugin; never under KVM
    plugin_options: tuple[str, ...] = ()  # additional options for the plugin
    append: str = ""
    runner: str = "qemu"
    environment: frozendict[str, str] = frozendict()
    files: frozendict[str, bytes] = frozendict()  # executable, by their path below /kxlab
    idle_timeout: float = 15  # seconds without console output that count as a hang
    extra_memory: int = 0  # MiB beyond the architecture's default
    kunit_suite: str = ""  # a glob for the suites whose results are in the kernel log

    def format_plan_file(self, arch: Arch, steps: tuple[TestStep, ...]) -> str:
        """The plan file for `steps`, in the format that rootfs/guest/init.c reads."""
        default_variables = {"KXLAB_CPUS": self.cpus, "KXLAB_ARCH": arch.name}
        assignments = [
            f"{name}={value}" for name, value in (default_variables | self.environment).items()
        ]
        return "".join(
            f"{x}\n" for x in (*assignments, *(f"{s.name} {s.program}".strip() for s in steps))
        )


MACHINE_STEP = TestStep("machine")

SMOKE_STEPS = tuple(
    TestStep(f"{group}.{name}")
    for group, names in {
        "post_lock_switch": (
            "address_spaces",
            "registers",
            "fork_exit",
            "unmap",
            "user_copy",
            "kernel_threads",
            "migration",
            "cpu_hotplug",
        ),
        "sync_core": ("contract", "rewrite", "borrowed_mm", "other_cpu", "switch_back"),
    }.items()
    for name in names
)

SWITCH_COUNT_STEPS = tuple(map(TestStep, SWITCH_BENCHMARKS))
