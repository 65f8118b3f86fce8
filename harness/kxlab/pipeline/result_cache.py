"""Stores each check's record for each target, so that an unchanged run takes no time.

Only a record with no failed build or boot and no missing result is stored. Anything else is tried
again. The policy is no part of the key, because records are evaluated anew.
"""

import os
import shlex
import shutil
from functools import cache
from pathlib import Path

import msgspec
from msgspec.structs import replace

import kxlab
from kxlab.build.compiler_identity import hash_programs
from kxlab.build.toolchain import get_userland_compiler_identity
from kxlab.cache import compute_digest, compute_directory_digest
from kxlab.config.architecture import list_arch_directories
from kxlab.context.target_context import TargetContext
from kxlab.context.target_workspace import TargetWorkspace
from kxlab.guest import programs, qemu
from kxlab.model.base import Outcome, Record
from kxlab.model.check_record import CheckRecord

_CACHE_KIND = "results"


class _ResultMetadata(Record, frozen=True):
    toolchain: str  # digests of the inputs that the check used; "" for one that it did not
    emulator: str
    builds: list[str]  # replay commands and `kxlab asm` point into these cache entries
    log_directory: bytes


def load_cached_result(workspace: TargetWorkspace, check: str) -> CheckRecord | None:
    """The stored record, whose logs are then in the workspace's log directory."""
    store = workspace.host.cache
    if not (entry := store.get_entry(_CACHE_KIND, _compute_key(workspace, check))):
        return None
    metadata = msgspec.msgpack.decode((entry / "metadata").read_bytes(), type=_ResultMetadata)
    is_current = (
        (not metadata.toolchain or metadata.toolchain == _identify_toolchain(workspace))
        and (not metadata.emulator or metadata.emulator == _identify_emulator(workspace))
        and all(store.get_entry("builds", key) for key in metadata.builds)
    )
    if not is_current:
        store.discard_entry(entry)
        return None
    data = (entry / "record").read_bytes()
    for file in (entry / "logs").iterdir():
        workspace.save_artifact(file.name, file)
        if file.suffix == ".config":
            # Replay commands name the config in the output directory.
            old_path = Path(os.fsdecode(metadata.log_directory), file.name)
            data = data.replace(
                _encode_path(old_path), _encode_path(workspace.log_directory / file.name)
            )
    return msgspec.json.decode(data, type=CheckRecord)


def store_result(context: TargetContext, record: CheckRecord) -> None:
    workspace, usage = context.workspace, context.usage
    if (
        record.missing_results
        or record.provisional
        or record.impossible
        or usage.uses_external_inputs
    ):
        return
    kernels = [future.result() for future in usage.kernels]
    boots = [future.result().boot for future in usage.guest_runs]
    if not all(kernel.ok for kernel in kernels) or any(
        b.outcome is not Outcome.PASS for b in boots
    ):
        return
    metadata = _ResultMetadata(
        _identify_toolchain(workspace) if usage.uses_toolchain else "",
        _identify_emulator(workspace) if boots else "",
        sorted({kernel.key for kernel in kernels}),
        os.fsencode(workspace.log_directory),
    )

    def write_entry(entry: Path) -> None:
        (entry / "logs").mkdir()
        for name in usage.artifacts:
            shutil.copyfile(workspace.log_directory / name, entry / "logs" / name)
        (entry / "record").write_bytes(msgspec.json.encode(record))
        (entry / "metadata").write_bytes(msgspec.msgpack.encode(metadata))

    context.host.cache.ensure_entry(
        _CACHE_KIND, _compute_key(workspace, context.check), write_entry
    )


def _compute_key(workspace: TargetWorkspace, check: str) -> str:
    job = workspace.job
    source_ids = [source.id for source in (job.sources.base, job.sources.patched)]
    series = [
        (x.description, x.source.id, x.is_backport, x.is_fix, x.skips_only_backports)
        for x in job.series
    ]
    options = replace(job.options, quick=False)
    return compute_digest(
        _identify_harness(),
        check,
        job.arch,
        job.spec,
        job.is_implicit,
        job.label,
        options,
        source_ids,
        series,
    )


@cache
def _identify_harness() -> str:
    return compute_directory_digest(
        Path(kxlab.__file__).parent,
        programs.GUEST_SOURCE_DIRECTORY,
        programs.PLUGIN_SOURCE_DIRECTORY,
        *list_arch_directories(),
    )


def _identify_toolchain(workspace: TargetWorkspace) -> str:
    job = workspace.job
    sparse = shutil.which("sparse") if job.spec.objects_only else None
    return compute_digest(
        hash_programs([Path(sparse)]) if sparse else (),
        [
            workspace.host.create_build_configuration(job.spec, source).key
            for _, source in job.sources.items()
        ],
    )


def _identify_emulator(workspace: TargetWorkspace) -> str:
    arch = workspace.job.arch
    # Whether KVM works is known only for this boot of the host.
    kvm = Path("/proc/sys/kernel/random/boot_id").read_text(), os.access("/dev/kvm", os.W_OK)
    return compute_digest(
        qemu.get_version(arch.qemu.program), get_userland_compiler_identity(arch), kvm
    )


def _encode_path(path: Path) -> bytes:
    """`path` as it appears in a shell command inside a JSON string."""
    return msgspec.json.encode(shlex.quote(str(path)))[1:-1]
