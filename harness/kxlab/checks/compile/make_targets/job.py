"""One make invocation in one directory, and its outcome."""

from enum import StrEnum

from kxlab.model.base import Record
from kxlab.model.records import Diagnostic


class BuildSystem(StrEnum):
    KBUILD = "kbuild"
    HOST_TOOL = "host tool"  # a stand-alone Makefile, with the host's compiler
    TARGET_TOOL = "target tool"  # a stand-alone Makefile, with the architecture's compiler


class Job(Record, frozen=True):
    """Each side derives its make goals from `sources`, because its Makefile may differ."""

    build_system: BuildSystem
    directory: str
    sources: tuple[str, ...]  # a Makefile among them selects the whole directory


class JobOutcome(Record, frozen=True, kw_only=True):
    errors: tuple[Diagnostic, ...] = ()  # empty if make succeeded
    warnings: tuple[Diagnostic, ...] = ()
    compiled_paths: frozenset[str] = frozenset()  # the inputs of each compile without an error
    uses_host_libraries: bool = False
    make_arguments: tuple[str, ...] = ()  # as in Fault
    replay_command: str = ""
