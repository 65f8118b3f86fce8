"""kxlab's command line for tests of the lean kernels, without the slow work that they do not test.

No check adds a wide or sanitizer target, whose bases take several times as long to build. `bench`
counts the switches but no path, since an edit to the scheduler reaches most of them.
"""

from kxlab.checks import wide_targets
lazy from kxlab.checks import bench
lazy from kxlab.cli.main import main
lazy from kxlab.pipeline import result_cache


class EmptyPathBench:
    def __init__(self, context, kernels):
        pass

    def count_selected_paths(self):
        return {}

    def count_revision(self, kernel, names):
        return {}


if __name__ == "__main__":
    wide_targets.select_wide_targets = lambda context: []
    wide_targets.select_sanitizer_target = lambda context: None
    # The checks are imported only now, and so bind the replacements.
    bench.PathBench = EmptyPathBench
    # A real run must not find these results in the cache.
    harness_id = result_cache._identify_harness()
    result_cache._identify_harness = lambda: f"{harness_id} without paths"
    main()
