"""i386 is defined by data alone, and boots and counts like a default architecture."""

import pytest

from faults import catalogue
from kxlab.model.measures import SWITCH_BENCHMARKS
from support.kernels import insert_in_switch, run_with_edits


def test_i386_passes_the_smoke_tests_and_counts_seven_nops(tmp_path):
    edit = insert_in_switch(catalogue.emit_nops(7))
    run = run_with_edits(tmp_path, edit, options=("--arch", "i686"))
    target = run.get_target("i386")
    assert target.checks["boot"].status == "pass"
    assert not target.missing_results
    for name in SWITCH_BENCHMARKS:
        counts = target.bench[name].instructions
        assert counts.patched - counts.base == pytest.approx(7, abs=0.05)
