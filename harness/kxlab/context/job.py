"""A job is one target with all of its input, so that it can run on any machine."""

from kxlab import rootfs
from kxlab.build import toolchain
from kxlab.config.architecture import Arch, get_arch
from kxlab.model.base import Record, Sides
from kxlab.model.change import Hunk
from kxlab.model.language import Language, detect_language
from kxlab.model.spec import TargetSpec
from kxlab.source.store import Source, SourceStore
from kxlab.workloads import requirements
from kxlab.workloads.options import JobOptions


class SeriesCommit(Record, frozen=True):
    """The tree after one patch or commit of the series."""

    subject: str
    source: Source
    commit: str = ""
    number: int = 0  # in the whole series, from 1
    is_backport: bool = False
    # It has a Fixes: tag, or is a revert or a backport. So is each unsampled commit before it.
    is_fix: bool = False
    skips_only_backports: bool = False  # each unsampled commit before it is a backport

    @property
    def description(self) -> str:
        commit = f"{self.commit[:12]} " if self.commit else ""
        return f'patch {self.number} ({commit}"{self.subject}")'


class Job(Record, frozen=True):
    spec: TargetSpec
    sources: Sides[Source]
    hunks: tuple[Hunk, ...]
    options: JobOptions
    checks: tuple[str, ...] = ()
    series: tuple[SeriesCommit, ...] = ()  # oldest first; a sample if the series is long
    each_patch: bool = False  # also run the checks on every commit of `series`
    label: str = ""  # distinguishes one step's logs from those of the whole change
    is_implicit: bool = False  # a check added the target; no option or setting asks for it

    @property
    def arch(self) -> Arch:
        return get_arch(self.spec.arch)

    @property
    def directory_name(self) -> str:
        """The name of the job's log directory, in the run's output directory."""
        return f"{self.spec.id}-{self.label}" if self.label else self.spec.id

    @property
    def impossible_reason(self) -> str:
        """Why the combination cannot exist, as far as is known before configuring."""
        root_reason = (
            rootfs.explain_unavailable(self.options.root, self.arch) if self.spec.boot else ""
        )
        return toolchain.explain_unsupported_compiler(self.arch, self.spec.cc) or root_reason

    @property
    def changes_only_prose(self) -> bool:
        is_prose = (
            hunk.exempt and detect_language(hunk.path) is Language.PROSE for hunk in self.hunks
        )
        return bool(self.hunks) and all(is_prose)

    def list_touched_files(self, source_store: SourceStore) -> list[str]:
        """The files with changed code that patched still has."""
        paths = dict.fromkeys(hunk.path for hunk in self.hunks if not hunk.exempt)
        return [path for path in paths if source_store.get_file(self.sources.patched, path)]

    def get_userland_options(self, source_store: SourceStore) -> str:
        """The Kconfig fragment of the userland variant, or "" if the job needs none."""
        if not self.spec.boot:
            return ""
        sources = self.sources.base, self.sources.patched
        return requirements.get_userland_options(self.options, self.arch, sources, source_store)
