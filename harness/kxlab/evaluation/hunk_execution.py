"""Explains why a hunk that was compiled did not run on any target."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from kxlab.analysis.coverage import NO_CODE_CHANGE
from kxlab.model.base import Outcome
from kxlab.model.change import Hunk
from kxlab.model.language import Language, detect_language
from kxlab.model.measures import Coverage, CoverageLevel, merge_coverage
from kxlab.model.result import Target

_DRIVER_DIRECTORIES = ("drivers/", "sound/")
# Below those directories, code that runs without a device of its own.
_SOFTWARE_DRIVER = re.compile(
    r"drivers/(android|base|connector|dma-buf|md|target|vhost)/"
    r"|drivers/block/(brd|drbd|loop|nbd|null_blk|rbd|ublk_drv|zram)\b"
    r"|drivers/char/(mem|misc|random)\.c|drivers/tty/(n_|pty|sysrq|tty_)"
    r"|drivers/net/(bonding|dummy|geneve|ipvlan|loopback|macsec|macvlan|netdevsim|netkit|ppp|tap"
    r"|team|tun|veth|vrf|vxlan|wireguard)\b|sound/core/"
)


def compute_run_coverage(hunks: Sequence[Hunk], targets: Sequence[Target]) -> tuple[Coverage, ...]:
    """Each hunk's best coverage in `targets`. One that was only compiled gets a reason."""
    run_coverage = list(merge_coverage(hunks, [target.coverage for target in targets]))
    bootable_targets = [
        target
        for target in targets
        if target.bootable and not target.objects_only and len(target.coverage) == len(hunks)
    ]
    for index, (hunk, coverage) in enumerate(zip(hunks, run_coverage, strict=True)):
        if coverage.level is CoverageLevel.BUILT and (bootable_targets or not coverage.reason):
            reason = _explain_not_executed(hunk, index, bootable_targets)
            run_coverage[index] = replace(coverage, reason=reason)
    return tuple(run_coverage)


def _explain_not_executed(hunk: Hunk, index: int, targets: Sequence[Target]) -> str:
    """`index` is that of `hunk` in the coverage of each of `targets`."""
    if detect_language(hunk.path) is not Language.C and not hunk.path.endswith(".rs"):
        return "not kernel code, so nothing executes it"
    if not targets:
        return "no kernel was booted"
    building_targets = [x for x in targets if x.coverage[index].level is CoverageLevel.BUILT]
    if not building_targets:
        return _explain_absence(hunk, [target.coverage[index] for target in targets])
    changed_targets = [x for x in building_targets if x.coverage[index] != NO_CODE_CHANGE]
    if not changed_targets:
        return NO_CODE_CHANGE.reason
    outcomes = {boot.outcome for target in changed_targets for boot in target.boots.patched}
    if not outcomes:
        return "no kernel that contains it was booted"
    if outcomes <= {Outcome.CRASH, Outcome.TIMEOUT}:
        return "not seen to run before the kernel crashed or hung"
    if _needs_device(hunk):
        return "not reached: no test calls it, or the emulated machine has no such device"
    return "not reached by any test"


def _explain_absence(hunk: Hunk, coverages: Sequence[Coverage]) -> str:
    """`coverages` say what each bootable target would need in order to compile `hunk`."""
    # The shortest reason is that of the kernel that lacks the fewest options.
    coverage = min(coverages, key=lambda x: (not x.reason, bool(x.required_arch), len(x.reason)))
    if options := coverage.required_options:
        verb = "are" if len(options) > 1 else "is"
        absence = f"{', '.join(options)} {verb} off in the booted kernels"
    elif coverage.required_arch:
        absence = f"no {coverage.required_arch} kernel was booted"
    else:
        absence = f"not in the booted kernels: {coverage.reason}".removesuffix(": ")
    if _needs_device(hunk):
        return f"not reached: a driver that needs its device; {absence}"
    return absence


def _needs_device(hunk: Hunk) -> bool:
    return hunk.path.startswith(_DRIVER_DIRECTORIES) and not _SOFTWARE_DRIVER.match(hunk.path)
