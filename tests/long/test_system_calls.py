"""`syscalls` and `sanitize` on real kernels: planted faults fail, and harmless edits pass."""

import re

import pytest

from faults.system_calls import BIG_ENDIAN_FAULT, PADDING_EDIT, SANITIZER_FAULTS
from kxlab.checks.syscalls import compare_kernels
from kxlab.context import builds
from kxlab.context.programs import search
from kxlab.context.programs.corpus import Corpus
from support import kernels, programs

SEED_COUNT = 20


@pytest.mark.parametrize("name", SANITIZER_FAULTS)
def test_a_fault_that_changes_no_result_fails_sanitize(name, tmp_path):
    edit, pattern = SANITIZER_FAULTS[name]
    run = programs.run_checks(tmp_path, edit, checks="sanitize")
    [target] = run.result.targets
    assert run.status == 1
    [finding] = [x for x in target.findings if re.search(pattern, x.message)][:1]
    assert finding.check == "sanitize"
    assert any(f"{edit[0]}:" in line for line in finding.lines)
    assert any("kxlab gdb --replay" in line for line in finding.lines)


def test_a_result_that_is_wrong_on_big_endian_fails_there_alone(tmp_path):
    run = programs.run_checks(tmp_path, BIG_ENDIAN_FAULT, arches="x86_64,s390x")
    assert run.status == 1
    assert [target.id for target in run.result.targets if target.findings] == ["s390x-gcc-wide"]


def test_an_edit_that_changes_no_behaviour_passes_both_checks(tmp_path):
    run = programs.run_checks(tmp_path, PADDING_EDIT, checks="syscalls,sanitize")
    assert run.status == 0
    assert run.result.hunks_executed == 1


@pytest.mark.parametrize("arch", kernels.DEFAULT_ARCHES)
def test_no_seed_finds_a_difference_in_a_slower_kernel(arch, tmp_path, monkeypatch):
    """Identical kernels replay identically. The padding moves code and timer ticks too."""
    with programs.open_context(tmp_path, arch, PADDING_EDIT) as context:
        pair = builds.build_kernels(context)
        for seed in range(SEED_COUNT):
            if seed:
                # Directed programs of every seed would explore the same two calls.
                monkeypatch.setattr(search, "ROUND_SIZES", ())
            evidence = compare_kernels(
                context, pair, Corpus(pair.patched, context.host.cache, seed)
            )
            result = evidence.result
            print(f"{arch}, seed {seed}: {evidence.program_count} programs", flush=True)
            assert (result.findings, result.missing_results, result.known) == ((), (), ())
