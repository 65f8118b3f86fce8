"""The specifications of targets and benchmarks."""

import re
import zlib

import msgspec

from kxlab.model.base import Record


class Fragment(Record, frozen=True):
    """Kconfig lines from the user."""

    name: str
    text: str


class TargetSpec(Record, frozen=True):
    arch: str
    cc: str = "gcc"
    profile: str = "lean"  # names joined by "+"
    name: str = ""  # of a target from kxlab.toml; it stands for the profile in the id
    defconfig: str = ""  # an in-tree make target, resolved on each side
    fragments: tuple[str, ...] = ()  # paths in the tree, read on each side
    config: Fragment | None = None  # --config
    boot: bool = True  # False: build and size only
    auto: bool = False  # a candidate, which --profile auto expands to zero or more targets
    # The lines that it added to `config`.
    selected_options: tuple[str, ...] = msgspec.field(name="picked", default=())
    opts_in: bool = False  # one of those is an option that the change adds
    append: str = ""  # one of several --append, each of which makes a target
    objects_only: bool = False  # it compiles single objects, and links no kernel
    # On each architecture's first `objects_only` target: all of those architectures, in the order
    # in which they claim work that one suffices for.
    peer_arches: tuple[str, ...] = ()
    shard_arch: str = ""  # the architecture whose shard runs it, if that is another

    @property
    def shard(self) -> str:
        return self.shard_arch or self.arch

    @property
    def is_first_object_target(self) -> bool:
        return self.peer_arches[:1] == (self.arch,)

    @property
    def id(self) -> str:
        return f"{self.arch}-{self.cc}-{self.name or self.profile}{_format_id_suffix(self.append)}"


def _format_id_suffix(append: str) -> str:
    """A suffix for `append` that is valid in a directory name, and independent of other targets."""
    sanitized = re.sub(r"[^A-Za-z0-9_.=-]+", "_", append)[:40]
    if sanitized != append:
        sanitized += f"-{zlib.crc32(append.encode(errors='replace')):08x}"
    return f"-{sanitized}" if append else ""


class Benchmark(Record, frozen=True):
    """One benchmark's file, and the requirements in its header comment."""

    name: str
    text: bytes
    is_c: bool
    built_in: bool = False
    summary: str = ""
    unit: str = "operation"
    packages: tuple[str, ...] = ()
    config: frozendict[str, str] = frozendict()  # the options that it needs, without CONFIG_
    build: str = ""  # Kconfig lines that include those, and may serve other benchmarks too
    memory: int = 0  # further MiB
    cpus: int = 1
    probe: str = ""  # kernel code for the end of a context switch
