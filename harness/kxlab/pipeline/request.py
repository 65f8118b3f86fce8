"""What the user asked for. Empty fields take their value from kxlab.toml, or else the default."""

from kxlab.model.base import Record
from kxlab.model.timing import DEFAULT_BOOTS
from kxlab.source.resolution import SourceOptions
from kxlab.workloads.options import Accel


class Request(Record, frozen=True, kw_only=True):
    tree: str = ""
    base: str = ""
    head: str = ""
    patches: tuple[str, ...] = ()
    prereqs: tuple[str, ...] = ()
    base_only: bool = False
    bisect: bool = False

    arch: tuple[str, ...] = ()
    cc: tuple[str, ...] = ()
    profile: tuple[str, ...] = ()
    config: str = ""
    shard: str = ""
    plan: str = ""  # a file that holds the RunPlan, which is then not computed again
    checks: tuple[str, ...] = ()
    skipped_checks: tuple[str, ...] = ()

    append: tuple[str, ...] = ()
    rootfs: str = ""
    packages: tuple[str, ...] = ()
    buildroot: str = ""
    runner: str = ""
    accel: Accel = "auto"
    tests: tuple[str, ...] = ()
    kselftests: tuple[str, ...] = ()
    kunit: tuple[str, ...] = ()

    benches: tuple[str, ...] = ()  # names and paths
    command: str = ""
    icache: str = ""
    timed: bool = False
    boots: int = DEFAULT_BOOTS
    export: str = ""

    acceptances: tuple[str, ...] = ()  # each KEY or KEY=REASON
    accept_growth: str = ""
    require_coverage: bool = False
    each_patch: bool = False
    quick: bool = False
    preview: bool = False  # show the --quick result first, and then the full one
    unconfined: bool = False
    jobs: int = 0
    scheduler: str = ""
    out: str = ""

    @property
    def source_options(self) -> SourceOptions:
        return SourceOptions(
            self.tree, self.base, self.head, self.patches, self.prereqs, self.base_only, self.bisect
        )
