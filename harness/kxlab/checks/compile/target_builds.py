"""What one object target has compiled so far, under all of its configs."""

from collections.abc import Collection, Sequence
from functools import partial

from kxlab import process
from kxlab.checks.compile import (
    attribution,
    make_targets,
    unbuilt,
)
from kxlab.checks.compile.code_blocks import CodeBlock, list_code_blocks
from kxlab.checks.compile.config_build import ConfigBuild
from kxlab.checks.compile.fault import Fault
from kxlab.context.object_configs import ObjectConfig
from kxlab.context.object_selection import is_kernel_source
from kxlab.context.target_context import TargetContext
from kxlab.model.change import Hunk
from kxlab.model.findings import CheckResult
from kxlab.model.measures import Coverage, CoverageLevel


class TargetBuilds:
    def __init__(self, context: TargetContext) -> None:
        self.context, self._job = context, context.job
        self._selection = context.get_object_selection()
        read_file = partial(context.host.source_store.read_text, self._job.sources.patched)
        blocks = list_code_blocks(self._job.hunks, read_file)
        self.blocks = [block for block in blocks if not make_targets.is_handled(block.path)]
        self._traced_paths = tuple(sorted({block.path for block in blocks if block.regions}))
        self.builds: dict[str, ConfigBuild] = {}
        self.results: list[CheckResult] = []
        # The coverage of hunks that have no block, by path.
        self.file_coverage: dict[str, Coverage] = {}

    def is_relevant(self, hunk: Hunk) -> bool:
        """Whether this target may have something to compile for `hunk`."""
        if hunk.path.startswith("tools/") and not self._job.spec.peer_arches:
            return False
        is_code = unbuilt.is_code(hunk) and not hunk.path.endswith(".rs")
        return self._selection.is_available(hunk.path) and (
            is_code or bool(self._selection.list_governed_files(hunk))
        )

    def get_build(self, config: ObjectConfig) -> ConfigBuild:
        return self.builds.setdefault(
            config.name, ConfigBuild(self.context, config, self._traced_paths)
        )

    def report_faults(self, config: ObjectConfig | None, faults: Collection[Fault]) -> None:
        if faults:
            self.results.append(attribution.report_faults(self.context, config, faults))

    def select_for_sparse(self, paths: Sequence[str]) -> Sequence[str]:
        with self.context.catch_missing_result("sparse"):
            if paths:
                process.find_program("sparse")
            return paths
        return ()

    def is_compiled(self, block: CodeBlock) -> bool:
        """An error that base lacks counts, since a compiler has read and rejected the change."""
        for build in self.builds.values():
            base_errors = {e.key for each in build.list_objects("base") for e in each.record.errors}
            for path, objects in build.objects.patched.items():
                for record in (each.record for each in objects):
                    if block.is_compiled_in(record) or any(
                        error.key not in base_errors and block.path in (path, error.path)
                        for error in record.errors
                    ):
                        return True
            prepared = build.get_compiler("patched").prepared.record
            is_source = is_kernel_source(block.path) and not block.regions
            if is_source and block.path in prepared.source_files:
                return True
        return self.file_coverage.get(block.path) == Coverage(CoverageLevel.BUILT)
