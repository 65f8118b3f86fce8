"""Exports a timing as a bundle for real hardware, and evaluates the resulting console logs."""

import re
import shlex
import shutil
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from string import Template

import msgspec
from msgspec.structs import replace

from kxlab.analysis import timing_statistics
from kxlab.build.kernel_build import KernelBuild
from kxlab.cache import compute_digest, create_marked_directory
from kxlab.config.architecture import ROOTFS_DIRECTORY
from kxlab.context.kernel_pair import BootEnvironment
from kxlab.context.target_context import TargetContext
from kxlab.elf import Elf
from kxlab.errors import InputError
from kxlab.guest import qemu
from kxlab.guest.console import Console
from kxlab.guest.plan import ExecutionMode, TestStep
from kxlab.model.base import Record, Side, Sides
from kxlab.model.timing import DEFAULT_BOOTS, MIN_BOOTS, Platform, TimingResult
from kxlab.user_text import decode_user_text, read_user_file
from kxlab.workflows.timed_boots import create_timed_plan, describe_boot_failure

MAX_LOG_BYTES = 256 * 2**20

_MANIFEST_NAME = "bundle.json"
_RESTART_STEP = TestStep("restart")
_BOOT_START_MARKER = "ktap: KTAP version 1"
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x1b[()][A-Z0-9]|\0")
# Console servers put a date or a host's name before the kernel's timestamp.
_TIMESTAMP = re.compile(r"\[ *\d+\.\d{6}\]")
_EMULATED = re.compile(r"(?i)qemu|dummy-virt")


class BundleManifest(Record, frozen=True):
    id: str
    target: str
    names: tuple[str, ...]  # of the benchmarks
    steps: tuple[str, ...]
    kernels: Sides[str]  # checksums of their notes, as the guest reports them
    boots: int  # of each side


def export_bundle(
    context: TargetContext,
    environment: BootEnvironment,
    names: Sequence[str],
    directory: Path,
    boot_count: int = DEFAULT_BOOTS,
) -> BundleManifest:
    """Write a bundle into `directory`, which must be new or empty.

    `environment`, `names` and `boot_count` are as for `timed_boots.time_benchmarks`. A bundle has
    one target, one plan and one `append`, so each needs a separate directory. Nothing is booted.
    """
    timing_statistics.validate_boot_count(boot_count)
    validate_bundle_directory(directory)
    kernels, plan = environment.kernels, create_timed_plan(environment.plan, ExecutionMode.KVM)
    bundle_id = compute_digest(
        kernels.reference.key, kernels.patched.key, plan, environment.root.key
    )[:8]
    variables = plan.environment | {"KXLAB_BUNDLE": bundle_id}
    plan = replace(plan, steps=(*plan.steps, _RESTART_STEP), environment=variables)
    machine = context.host.guest_runner.create_machine(kernels.reference, plan, environment.root)
    create_marked_directory(directory)
    (directory / "logs").mkdir()
    shutil.copyfile(machine.initramfs, directory / "initramfs.cpio")
    for side, kernel in kernels.list_sides():
        (directory / side).mkdir()
        shutil.copyfile(kernel.image, directory / side / "kernel")
        shutil.copyfile(kernel.output_directory / ".config", directory / side / "config")
    kernel_parameters = [*qemu.get_kernel_parameters(machine.arch, plan), f"maxcpus={plan.cpus}"]
    values = {
        "target": context.job.spec.id,
        "names": ", ".join(names),
        "total": 2 * boot_count,
        "cpus": plan.cpus,
        "memory": machine.memory,
        "parameters": shlex.quote(" ".join([*kernel_parameters, "rdinit=/kxlab/init"])),
    }
    for name in ("README.txt", "next-boot"):
        text = (ROOTFS_DIRECTORY / "bundle" / name).read_text()
        (directory / name).write_text(_BundleTemplate(text).substitute(values))
    (directory / "next-boot").chmod(0o755)
    steps = tuple(step.name for step in plan.steps)
    checksums = Sides(_compute_checksum(kernels.reference), _compute_checksum(kernels.patched))
    manifest = BundleManifest(
        bundle_id, context.job.spec.id, tuple(names), steps, checksums, boot_count
    )
    (directory / _MANIFEST_NAME).write_bytes(
        msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
    )
    return manifest


def validate_bundle_directory(directory: Path) -> None:
    """Raise InputError unless `directory` is absent or empty."""
    if directory.exists(follow_symlinks=False) and (
        not directory.is_dir() or any(directory.iterdir())
    ):
        raise InputError(f"{directory} already exists", "A bundle needs a new or empty directory.")


def read_manifest(directory: Path) -> BundleManifest:
    try:
        return msgspec.json.decode((directory / _MANIFEST_NAME).read_bytes(), type=BundleManifest)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(
            f"{directory} is not a bundle: {error}",
            "Name a directory that `kxlab bench --export` wrote.",
        ) from error


def evaluate_logs(directory: Path, logs: Sequence[Path] = ()) -> dict[str, TimingResult]:
    """Evaluate the console logs in `logs`, by default all those in `directory`/logs.

    It needs no kernel, tree or cache. `read_manifest(directory).target` names the target. Raises
    InputError for logs that cannot be evaluated.
    """
    boot_samples = _BootSamples(read_manifest(directory))
    for file in _list_log_files(logs or [directory / "logs"]):
        boot_samples.read_log(file)
    samples, notes = boot_samples.pair_samples()
    machines = {
        timing_statistics.read_fact(facts, "boot", "machine") or ""
        for facts in (*samples.base, *samples.patched)
    }
    if len(machines) > 1:
        raise InputError(f"the logs come from different machines: {'; '.join(sorted(machines))}")
    platform = Platform.EMULATION if _EMULATED.search(machines.pop()) else Platform.HARDWARE
    if platform is Platform.HARDWARE:
        for facts, name in product((*samples.base, *samples.patched), boot_samples.manifest.names):
            if reason := timing_statistics.describe_coarse_clock(facts, name):
                raise InputError(
                    f"a boot did not time {name}: {reason}",
                    "Export with --profile defconfig, or on x86 with --append tsc=reliable.",
                )
    return {
        name: timing_statistics.evaluate_timing(name, samples, platform, notes)
        for name in boot_samples.manifest.names
    }


class _BundleTemplate(Template):
    delimiter = "@@"


def _compute_checksum(kernel: KernelBuild) -> str:
    elf = Elf(kernel.vmlinux)
    notes = b"".join(
        elf.read_section(section) for section in elf.sections if section.name == ".notes"
    )
    return f"{zlib.crc32(notes):08x}"


def _list_log_files(paths: Sequence[Path]) -> list[Path]:
    files = [
        file
        for path in paths
        for file in (sorted(path.rglob("*")) if path.is_dir() else [path])
        if not file.is_dir() and (file == path or not file.name.startswith("."))
    ]
    if not files:
        raise InputError(f"{paths[0]} holds no log", "Save the machine's console output there.")
    return files


def _read_log_lines(file: Path) -> Iterator[str]:
    data = read_user_file(file, MAX_LOG_BYTES)
    for line in _ESCAPE.sub("", decode_user_text(data, errors="replace")).splitlines():
        timestamp = _TIMESTAMP.search(line)
        yield line[timestamp.start() if timestamp else 0 :].rstrip()


def _parse_boots(file: Path, steps: Sequence[str]) -> list[tuple[str, Console]]:
    """Each boot in `file`, with its location. Output between the boots is ignored."""
    consoles: list[tuple[str, Console]] = []
    current = None
    for line in _read_log_lines(file):
        if line.endswith(_BOOT_START_MARKER):
            current = Console(steps)
            consoles.append((f"boot {len(consoles) + 1} in {file}", current))
        if current and not current.ended and "Linux version " not in line:
            current.parse_line(line)
        else:
            current = None
    return consoles


@dataclass
class _BootSamples:
    """The samples from a bundle's console logs."""

    manifest: BundleManifest
    samples: Sides[list[timing_statistics.Facts]] = field(default_factory=lambda: Sides([], []))
    notes: list[str] = field(default_factory=list)

    def read_log(self, file: Path) -> None:
        consoles = _parse_boots(file, self.manifest.steps)
        if not consoles:
            self.notes.append(f"{file} holds no boot of a bundle, as plain text.")
        for location, console in consoles:
            side = self._identify_side(location, console.facts)
            # A line corrupted on the serial link breaks the protocol, but is not a kernel failure.
            is_corrupted = any(problem.key == "protocol" for problem in console.find_problems())
            if (reason := describe_boot_failure(console)) and (console.crashed or not is_corrupted):
                raise InputError(
                    f"{location} ({side or 'side unknown'}) failed: {reason}",
                    "The times of a kernel that fails mean nothing.",
                )
            is_complete = all(
                timing_statistics.has_sample(console.facts, name) for name in self.manifest.names
            )
            if not (side and is_complete and console.ended and not is_corrupted):
                skip_messages = (test.message for test in console.results if test.message)
                skip_reason = next(skip_messages, "it is cut short or damaged")
                self.notes.append(f"Left out {location} ({side or 'side unknown'}): {skip_reason}.")
            elif console.facts in getattr(self.samples, side):
                self.notes.append(f"Left out {location}: it is a copy of another.")
            else:
                getattr(self.samples, side).append(console.facts)

    def _identify_side(self, location: str, facts: timing_statistics.Facts) -> Side | None:
        """The side that booted, or None if `facts` are incomplete."""
        boot_facts = [
            timing_statistics.read_fact(facts, "boot", fact_name)
            for fact_name in ("bundle", "kernel", "number", "machine")
        ]
        bundle_id, kernel_checksum = boot_facts[:2]
        if bundle_id and bundle_id != self.manifest.id:
            raise InputError(
                f"{location} is of another bundle: {bundle_id}, not {self.manifest.id}",
                "Import logs into the bundle that they were made with.",
            )
        if None in boot_facts:
            return None
        sides = [
            side for side, checksum in self.manifest.kernels.items() if checksum == kernel_checksum
        ]
        if not sides:
            raise InputError(f"{location} is of a kernel that is not in this bundle")
        if sides[1:] and not _get_boot_number(facts):
            raise InputError(
                f"{location} could be of either side, since the two kernels are the same",
                "Boot with the command line that next-boot gives, which has KXLAB_BOOT.",
            )
        return timing_statistics.get_boot_side(_get_boot_number(facts)) if sides[1:] else sides[0]

    def pair_samples(self) -> tuple[Sides[list[timing_statistics.Facts]], list[str]]:
        """Equally many boots of each side, in the order in which they ran, and the notes."""
        base, patched = (sorted(side, key=_get_boot_number) for _, side in self.samples.items())
        pair_count, notes = min(len(base), len(patched)), list(self.notes)
        if pair_count < MIN_BOOTS:
            missing_sides = " or ".join(
                side for side, side_samples in self.samples.items() if not side_samples
            )
            counts = f"only {len(base)} of base's boots and {len(patched)} of patched's"
            advice = f"Each side needs {MIN_BOOTS}, and the bundle asks for {self.manifest.boots}."
            raise InputError(
                f"the logs hold {f'no whole boot of {missing_sides}' if missing_sides else counts}",
                "\n".join([advice, *notes[:10]]),
            )
        if unmatched_count := len(base) + len(patched) - 2 * pair_count:
            notes.append(f"Boots left out because the other side has fewer: {unmatched_count}.")
        if not all(map(_get_boot_number, (*base, *patched))):
            notes.append("The boots are not numbered, so nothing shows that the sides alternated.")
        return Sides(base[:pair_count], patched[:pair_count]), notes


def _get_boot_number(facts: timing_statistics.Facts) -> int:
    """KXLAB_BOOT from the kernel command line, or 0 if it is absent."""
    text = timing_statistics.read_fact(facts, "boot", "number") or ""
    return int(text) if text.isdecimal() and len(text) < 9 else 0
