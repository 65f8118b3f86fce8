"""Transfers a job's sources and root filesystems: the client packs them, a worker caches them."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from kxlab import process, rootfs
from kxlab.cache import compute_sha256
from kxlab.cluster.messages import ArtifactRequest, RunManifest, encode_message
from kxlab.context.host_resources import HostResources
from kxlab.context.job import Job
from kxlab.errors import HostError
from kxlab.model.base import Sides
from kxlab.model.policy import Policy
from kxlab.rootfs.apt import SUITE_VARIABLE
from kxlab.rootfs.archive import extract_archive
from kxlab.rootfs.buildroot import NON_SOURCE_ENTRIES
from kxlab.source.store import Source
from kxlab.workloads.options import IDLE_TIMEOUT_VARIABLE

type ArtifactFetcher = Callable[[ArtifactRequest, Path], None]

_FORWARDED_VARIABLES = (IDLE_TIMEOUT_VARIABLE, SUITE_VARIABLE)
_NO_SOURCES = Sides(Source("", ""), Source("", ""))
_UTF8_ENVIRONMENT = {"LC_ALL": "C.UTF-8"}


@dataclass
class ArtifactServer:
    """The client's side. It serves only the artifacts that the RunManifest refers to."""

    host: HostResources
    scratch_directory: Path
    _packers: dict[ArtifactRequest, Callable[[], Path]] = field(default_factory=dict)
    _packed_files: dict[ArtifactRequest, Path] = field(default_factory=dict)

    def register_jobs(self, jobs: Sequence[Job], policy: Policy, cpu_count: int) -> None:
        """`jobs` must belong to one run: they share their sources and their root filesystem."""
        first_job = jobs[0]
        commits = first_job.series
        for source in (
            first_job.sources.base,
            first_job.sources.patched,
            *(c.source for c in commits),
        ):
            self._packers[ArtifactRequest("snapshot", source.snapshot)] = partial(
                self._pack_snapshot, source.snapshot
            )
        booting_jobs = [job for job in jobs if job.spec.boot and not job.impossible_reason]
        manifest = RunManifest(
            first_job.sources,
            first_job.hunks,
            tuple(replace(job, sources=_NO_SOURCES, hunks=(), series=()) for job in jobs),
            commits,
            policy,
            cpu_count,
            {name: os.environ.get(name, "") for name in _FORWARDED_VARIABLES},
            self._register_root_filesystems(booting_jobs),
            self._register_buildroot(first_job.options.root) if booting_jobs else "",
        )
        self._packed_files[ArtifactRequest("order")] = self.scratch_directory / "order"
        self._packed_files[ArtifactRequest("order")].write_bytes(encode_message(manifest))

    def get_artifact(self, request: ArtifactRequest) -> Path:
        """The requested file. A snapshot is packed on its first request. Not thread-safe."""
        if request not in self._packed_files:
            if request not in self._packers:
                raise HostError(f"it asked for a {request.kind} that is no part of this run")
            self._packed_files[request] = self._packers[request]()
        return self._packed_files[request]

    def _pack_snapshot(self, key: str) -> Path:
        return _pack_archive(
            self.host.source_store.get_view(Source(key, key)), ["."], self.scratch_directory / key
        )

    def _register_root_filesystems(self, jobs: Sequence[Job]) -> dict[str, str]:
        keys = {}
        for job in {job.spec.arch: job for job in jobs}.values():
            if job.options.root.name not in rootfs.ROOTFS_NAMES:
                root = rootfs.prepare_rootfs(
                    job.options.root, job.arch, self.host.cache, self.host.job_server
                )
                assert root.cpio
                keys[job.spec.arch] = key = compute_sha256(root.cpio)
                self._packed_files[ArtifactRequest("root", key)] = root.cpio
        return keys

    def _register_buildroot(self, spec: rootfs.RootSpec) -> str:
        if not spec.buildroot:
            return ""
        directory = Path(spec.buildroot).expanduser()
        entry_names = [
            f"./{entry.name}"
            for entry in directory.iterdir()
            if entry.name not in NON_SOURCE_ENTRIES
        ]
        archive = _pack_archive(
            directory, sorted(entry_names), self.scratch_directory / "buildroot"
        )
        self._packed_files[ArtifactRequest("buildroot", key := compute_sha256(archive))] = archive
        return key


@dataclass(frozen=True)
class ArtifactClient:
    """A worker's side. It fetches the artifacts that are not in the worker's cache."""

    host: HostResources
    fetch_artifact: ArtifactFetcher

    def resolve_job(self, manifest: RunManifest, index: int) -> Job:
        """Job `index`, with this machine's snapshots and paths instead of the client's."""
        job = manifest.get_job(index)
        spec, root = job.spec, job.options.root
        if spec.boot and (key := manifest.rootfs_keys.get(spec.arch)):
            root = replace(root, name=str(self._get_cached_artifact(ArtifactRequest("root", key))))
        if spec.boot and manifest.buildroot_key:
            root = replace(
                root,
                buildroot=str(
                    self._get_cached_artifact(ArtifactRequest("buildroot", manifest.buildroot_key))
                ),
            )
        sources = Sides(
            self.resolve_source(job.sources.base), self.resolve_source(job.sources.patched)
        )
        series = tuple(
            replace(commit, source=self.resolve_source(commit.source)) for commit in job.series
        )
        return replace(job, sources=sources, series=series, options=replace(job.options, root=root))

    def resolve_source(self, client_source: Source) -> Source:
        source_store, key = self.host.source_store, client_source.snapshot
        snapshot_source = Source(key, key)
        if not source_store.cache.get_entry("snapshots", key):
            # A tree similar to a cached snapshot is stored as changes to it, and shares its builds.
            snapshot_source = source_store.get_or_import(
                ("cluster", key), partial(self._fetch_snapshot, key)
            )
        local_source = source_store.derive_source(snapshot_source, client_source.changes)
        _verify_key("source tree", local_source.id, client_source.id)
        return local_source

    def _fetch_snapshot(self, key: str) -> Source:
        with self.host.cache.create_scratch_directory() as directory:
            self.fetch_artifact(ArtifactRequest("snapshot", key), directory / "archive")
            _unpack_archive(directory / "archive", directory / "src")
            source = self.host.source_store.import_scratch_directory(directory)
        _verify_key("source tree", source.id, key)
        return source

    def _get_cached_artifact(self, request: ArtifactRequest) -> Path:
        def write_entry(directory: Path) -> None:
            self.fetch_artifact(request, directory / "root")
            _verify_key(request.kind, compute_sha256(directory / "root"), request.key)
            if request.kind == "buildroot":
                _unpack_archive(directory / "root", directory / "buildroot")

        return (
            self.host.cache.ensure_entry("parcels", f"{request.kind}-{request.key}", write_entry)
            / request.kind
        )


def _verify_key(description: str, actual_key: str, expected_key: str) -> None:
    if actual_key != expected_key:
        raise HostError(
            f"the received {description} does not match its key",
            "If the client's cache was edited, run `kxlab cache --clear` there.",
        )


def _pack_archive(directory: Path, names: Collection[str], archive: Path) -> Path:
    command: process.Argv = ["bsdtar", "-cf", archive, "--zstd", "--format", "gnutar"]
    process.run_command([*command, "-C", directory, *names], env=_UTF8_ENVIRONMENT)
    return archive


def _unpack_archive(archive: Path, directory: Path) -> None:
    extract_archive(archive, directory)
    archive.unlink()
