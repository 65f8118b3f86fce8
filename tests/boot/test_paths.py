"""Real path counts show a slowdown, and not the state of the clocks or the allocators."""

import pytest

from faults.catalogue import emit_nops
from kxlab.model.spec import TargetSpec
from support.counting import count_every_path, run_bench_check
from support.kernels import insert_before


def test_forty_paths_are_exact_in_any_order(tmp_path):
    growth = count_every_path(tmp_path, TargetSpec("x86_64"), seed=1)
    assert len(growth) >= 40
    assert growth == dict.fromkeys(growth, 0)


def test_a_slower_system_call_fails_its_own_path_alone(tmp_path):
    anchor = "\t/* Lockless, only current can change ->blocked"
    edit = insert_before(anchor, emit_nops(100), "kernel/signal.c")
    target = run_bench_check(tmp_path, TargetSpec("x86_64"), edit)
    assert [finding.key for finding in target.findings] == ["bench:sigprocmask"]
    assert target.bench["sigprocmask"].growth == pytest.approx(100, abs=5)
