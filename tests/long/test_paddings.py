"""Code that never runs moves all the code after it, and must change no count."""

from random import Random

import pytest

from faults import catalogue
from kxlab.model.measures import SWITCH_BENCHMARKS
from support.counting import PATH_TARGETS, compute_changes, count_every_path, trace_count_boots
from support.kernels import DEFAULT_ARCHES, insert_before, insert_in_switch

PADDING_COUNT = 20
MAX_PADDING_NOPS = 8192  # at least a page on every architecture
TOLERANCE = 0.1


def create_padding_edit(seed):
    """Return an edit that adds an uncalled function of random size to .text and .sched.text."""
    generator = Random(seed)
    code = ""
    for index, section in enumerate(("", "__sched ")):
        body = catalogue.emit_nops(generator.randrange(1, MAX_PADDING_NOPS))
        code += f"static __used void {section}kxlab_padding_{index}(void)\n{{\n{body}}}\n\n"
    return insert_before("static inline void kmap_local_sched_out(void)\n", code)


@pytest.mark.parametrize("arch", DEFAULT_ARCHES)
@pytest.mark.parametrize("seed", range(PADDING_COUNT))
def test_padding_changes_no_count(tmp_path, arch, seed):
    with trace_count_boots(tmp_path, arch, create_padding_edit(seed)) as sides:
        base_addresses, patched_addresses = (
            [f.value for f in side.symbols.elf.functions] for _, side in sides.items()
        )
        assert patched_addresses != base_addresses
        assert compute_changes(sides) == pytest.approx(
            dict.fromkeys(SWITCH_BENCHMARKS, 0), abs=TOLERANCE
        )


@pytest.mark.parametrize("spec", PATH_TARGETS, ids=lambda spec: spec.id)
@pytest.mark.parametrize("seed", range(PADDING_COUNT))
def test_padding_changes_no_path_count(tmp_path, spec, seed):
    growth = count_every_path(tmp_path, spec, create_padding_edit(seed), seed=seed)
    assert len(growth) >= 40
    assert growth == dict.fromkeys(growth, 0)


@pytest.mark.parametrize("arch", DEFAULT_ARCHES)
def test_seven_nops_add_seven_instructions(tmp_path, arch):
    with trace_count_boots(tmp_path, arch, insert_in_switch(catalogue.emit_nops(7))) as sides:
        assert compute_changes(sides) == pytest.approx(
            dict.fromkeys(SWITCH_BENCHMARKS, 7), abs=0.05
        )
