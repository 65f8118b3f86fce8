"""Measures which hunks and blocks an object target has compiled."""

from collections.abc import Sequence

from kxlab.checks.compile import (
    make_targets,
    unbuilt,
)
from kxlab.checks.compile.code_blocks import CodeBlock
from kxlab.checks.compile.evidence import CompileEvidence, UnbuiltBlock
from kxlab.checks.compile.target_builds import TargetBuilds
from kxlab.model.change import Hunk
from kxlab.model.findings import merge_check_results
from kxlab.model.measures import Coverage, CoverageLevel
from kxlab.source.kbuild.makefiles import explain_arch_mismatch


class ObjectCoverage:
    def __init__(self, target: TargetBuilds) -> None:
        self._target, self._context, self._job = target, target.context, target.context.job
        self._selection = target.context.get_object_selection()

    def create_evidence(self) -> CompileEvidence:
        unbuilt_blocks = [
            UnbuiltBlock(block.hunk_index, block.line_numbers[0], self._explain_block(block))
            for block in self._target.blocks
            if not self._target.is_compiled(block)
        ]
        coverage = tuple(
            self._measure_hunk(index, hunk, unbuilt_blocks)
            for index, hunk in enumerate(self._job.hunks)
        )
        self._context.record_coverage(coverage)
        return CompileEvidence(
            coverage=coverage,
            result=merge_check_results(self._target.results),
            unbuilt_blocks=tuple(unbuilt_blocks),
        )

    def _explain_block(self, block: CodeBlock) -> Coverage:
        for build in self._target.builds.values():
            for compiled in build.objects.patched.get(block.path, ()):
                if errors := compiled.record.errors:
                    reason = f"it fails to compile on base too: {errors[0].message}"
                    return Coverage(CoverageLevel.NOT_BUILT, reason)
        if self._job.spec.is_first_object_target:
            return unbuilt.explain_block(self._context, self._selection, block)
        return Coverage(CoverageLevel.NOT_BUILT)

    def _measure_hunk(
        self, index: int, hunk: Hunk, unbuilt_blocks: Sequence[UnbuiltBlock]
    ) -> Coverage:
        if hunk.exempt:
            return Coverage(CoverageLevel.EXEMPT)
        if block_count := sum(block.hunk_index == index for block in self._target.blocks):
            remaining = [block.coverage for block in unbuilt_blocks if block.hunk_index == index]
            return remaining[0] if len(remaining) == block_count else Coverage(CoverageLevel.BUILT)
        if hunk.path in self._target.file_coverage:
            return self._target.file_coverage[hunk.path]
        if hunk.path.endswith(".rs"):
            return Coverage(CoverageLevel.NOT_BUILT, "kxlab has no Rust compiler")
        if mismatch := explain_arch_mismatch(hunk.path, self._selection.arch):
            return mismatch
        is_deleted = not self._context.host.source_store.get_file(
            self._job.sources.patched, hunk.path
        )
        if not self._target.builds or (make_targets.is_handled(hunk.path) and not is_deleted):
            return Coverage(CoverageLevel.NOT_BUILT)
        # Kconfig or make has read the file, and what it governs has been compiled.
        is_read = any(
            b.get_compiler("patched").prepared.record.ok for b in self._target.builds.values()
        )
        if is_read and self._target.is_relevant(hunk):
            return Coverage(CoverageLevel.BUILT)
        return Coverage(CoverageLevel.NOT_BUILT)
