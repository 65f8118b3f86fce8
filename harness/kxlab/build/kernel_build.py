"""The configuration, request, metadata and result of a kernel build."""

import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from kxlab.build import kconfig, option_tools
from kxlab.build.toolchain import Toolchain
from kxlab.cache import compute_digest
from kxlab.config.architecture import Arch
from kxlab.errors import HostError
from kxlab.model.base import Outcome, Record
from kxlab.model.records import Build, Diagnostic
from kxlab.source.store import Manifest, Source, SourceOverlay

# Increment this when a change to the builder alters what it caches.
_CACHE_FORMAT_VERSION = 2

_REPRODUCIBILITY_VARIABLES = (
    "KBUILD_BUILD_TIMESTAMP=2025-01-01T00:00Z",
    "KBUILD_BUILD_USER=kxlab",
    "KBUILD_BUILD_HOST=kxlab",
    "KBUILD_BUILD_VERSION=1",
    "LOCALVERSION=",
)


@dataclass(frozen=True)
class BuildConfiguration:
    arch: Arch
    toolchain: Toolchain
    kconfig_request: kconfig.KconfigRequest
    sandboxed: bool = True

    @cached_property
    def key(self) -> str:
        config = (
            self.kconfig_request.config_target,
            self.kconfig_request.complete_config,
            self.kconfig_request.options,
            self.kconfig_request.boot_options,
        )
        flags = self.get_make_variables("", ""), self.arch.kernel.targets
        option_order = list(self.kconfig_request.options)
        return compute_digest(
            _CACHE_FORMAT_VERSION,
            self.toolchain.identity,
            config,
            option_order,
            flags,
            self.sandboxed,
            *option_tools.hash_option_tools(self.kconfig_request),
        )[:12]

    def get_make_variables(self, source_root: str, output_directory: str) -> list[str]:
        """make's variables, which make the result independent of the two directories' paths."""
        debug_flags = (
            f"-fdebug-prefix-map={source_root}=/kxlab/src "
            f"-fdebug-prefix-map={output_directory}=/kxlab/out"
        )
        return [
            *self.toolchain.make_variables,
            *_REPRODUCIBILITY_VARIABLES,
            (
                f"KCFLAGS={' '.join(self.toolchain.cflags)} "
                f"$(if $(CONFIG_DEBUG_INFO),,-g1) {debug_flags}"
            ),
            f"KAFLAGS=$(if $(CONFIG_DEBUG_INFO),,-g1) {debug_flags}",
        ]

    def format_replay_command(
        self,
        source: SourceOverlay,
        config_path: Path,
        make_targets: tuple[str, ...],
        *,
        is_request: bool = False,
    ) -> str:
        """With `is_request`, `config_path` has only the options of `kconfig_request`."""
        variables = shlex.join(self.get_make_variables("$(abs_srctree)", "$(CURDIR)"))
        search_path = ":".join(
            str(directory)
            for directory in self.toolchain.directories
            if not directory.is_relative_to("/usr")
        )
        prefix = f'PATH={shlex.quote(search_path)}:"$PATH" ' if search_path else ""
        config_file, config_goal = ".config", "olddefconfig"
        if is_request:
            config_file = "all.config"
            config_goal = f"KCONFIG_ALLCONFIG=$O/{config_file} {self.kconfig_request.config_target}"
        return (
            f"{format_source_command(source)} && O=$(mktemp -d) && "
            f"cp {shlex.quote(str(config_path))} $O/{config_file} && "
            f'{prefix}make -C "$S" O=$O -j$(nproc) {variables} {config_goal} '
            f"{shlex.join(make_targets)}"
        )


def format_source_command(source: SourceOverlay) -> str:
    """A shell command that sets $S to a directory with the whole of `source`."""
    tree, upper_directory = (
        shlex.quote(str(directory))
        for directory in (source.lower_directory, source.upper_directory)
    )
    if not source.paths:
        return f"S={tree}"
    return f"S=$(mktemp -d) && cp -a {tree}/. $S && cp -a {upper_directory}/. $S"


@dataclass(frozen=True)
class BuildRequest:
    configuration: BuildConfiguration
    source: Source
    base: Source  # its files are trusted
    make_targets: tuple[str, ...] = ()
    # It differs in a few options. Its builds are incremental bases if `configuration` has none.
    parent_configuration: BuildConfiguration | None = None
    records_symbols: bool = False  # so that base can be derived from this build


class BuildMetadata(Record, frozen=True, array_like=True):
    """Stored with a build's output, for incremental builds that are based on it."""

    snapshot: str
    changes: Manifest
    complete: bool  # False if only some make targets were built
    source_mount_point: str
    warnings: dict[str, list[Diagnostic]]  # by the make target that produced them
    build: Build
    make_targets: tuple[str, ...]
    skipped_objects: tuple[str, ...] = ()  # those compiled from other versions of the headers
    untrusted_paths: tuple[str, ...] = ()  # changed by a patch, in this build or its bases
    equivalent_build_key: str = ""  # a quick build with identical loaded sections
    checksum: str = ""  # of the output directory
    is_derived: bool = False  # `skipped_objects` are proved to have the code that they would get

    @property
    def is_provisional(self) -> bool:
        return bool(self.skipped_objects) and not self.is_derived


@dataclass(frozen=True)
class KernelBuild:
    key: str
    configuration: BuildConfiguration
    source: Source
    entry_directory: Path  # contains out/ and build.log
    metadata: BuildMetadata

    @property
    def ok(self) -> bool:
        return self.metadata.build.outcome is Outcome.PASS

    @property
    def output_directory(self) -> Path:
        return self.entry_directory / "out"

    @property
    def vmlinux(self) -> Path:
        return self.output_directory / "vmlinux"

    @property
    def image(self) -> Path:
        return self.output_directory / self.configuration.arch.kernel.image

    @property
    def dtb(self) -> Path | None:
        candidates = (self.output_directory / name for name in self.configuration.arch.kernel.dtb)
        return next((file for file in candidates if file.exists()), None)

    @cached_property
    def config(self) -> kconfig.Options:
        return read_config(self.output_directory)


def read_build_metadata(entry_directory: Path) -> BuildMetadata:
    try:
        return msgspec.msgpack.decode((entry_directory / "state").read_bytes(), type=BuildMetadata)
    except (FileNotFoundError, msgspec.DecodeError) as error:
        raise HostError(
            f"the build metadata in {entry_directory} is missing or corrupt",
            "`kxlab cache --clear` removes it.",
        ) from error


def read_config(output_directory: Path) -> kconfig.Options:
    file = output_directory / ".config"
    if file.is_symlink() or not file.is_file():
        return {}
    return kconfig.parse_config(file.read_text(errors="replace"))
