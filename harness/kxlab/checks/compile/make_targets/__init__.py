"""Builds what is not an ordinary kernel object, through its own make target."""

from collections.abc import Sequence

from kxlab.build.object_compiler.compiler import ObjectCompiler
from kxlab.checks.compile.make_targets.comparison import MakeTargetResult, compare_sides
from kxlab.checks.compile.make_targets.paths import is_handled
from kxlab.checks.compile.make_targets.planner import plan_jobs
from kxlab.model.base import Sides
from kxlab.model.change import Hunk

__all__ = ["MakeTargetResult", "build_make_targets", "is_handled"]


def build_make_targets(
    compilers: Sides[ObjectCompiler], hunks: Sequence[Hunk], is_first_arch: bool
) -> MakeTargetResult:
    """Build the device trees, tools, host programs, uapi headers and boot code that `hunks` touch.

    Files that belong to no architecture are built only if `is_first_arch`. The result can include
    paths for which `is_handled` is false. A path that any architecture built counts as built.
    """
    return compare_sides(compilers, plan_jobs(compilers.patched, hunks, is_first_arch), hunks)
