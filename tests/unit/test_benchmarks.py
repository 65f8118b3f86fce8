"""Benchmark files, probe insertion, code layouts, and the evaluation and reporting of results."""

import re

import numpy as np
import pytest
from msgspec.structs import replace

from kxlab.analysis.icache_simulation import classify_trend
from kxlab.checks.bench import BenchCheck, BenchEvidence
from kxlab.config import settings
from kxlab.errors import InputError, KxlabError
from kxlab.guest import layout
from kxlab.model.base import Outcome, Sides
from kxlab.model.findings import TargetDetails
from kxlab.model.measures import (
    Bench,
    CacheComparison,
    CacheGeometry,
    CacheStatistics,
    Simulation,
    Trend,
)
from kxlab.model.policy import Policy
from kxlab.model.records import Boot
from kxlab.model.spec import TargetSpec
from kxlab.pipeline import target_matrix
from kxlab.pipeline.request import Request
from kxlab.report import html, markdown, terminal
from kxlab.workloads import benchmark_catalog, switch_probe
from support import results

SCRIPT = """#!/bin/sh
# Serves pages.
# unit: request
# packages: nginx, apache2-utils
# config: CONFIG_A=y CONFIG_B=n
true
# unit: this is past the opening comment
"""
CORE_TEMPLATE = """#include "sched.h"

static __always_inline struct rq *
context_switch(struct rq *rq, struct task_struct *prev)
{
	/* switch_to(a, b, a); */
	switch_to(prev, next, prev);
	barrier();

	TAIL
}
"""


def load_benchmark_file(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    request = Request(benches=(str(tmp_path / name),))
    [benchmark] = target_matrix.create_job_options(request, settings.Settings()).benches
    return benchmark


def test_header_parsing_ignores_bom_and_line_endings(tmp_path):
    expected = load_benchmark_file(tmp_path, "web.sh", SCRIPT.encode())
    assert (expected.name, expected.summary, expected.unit) == ("web", "Serves pages.", "request")
    assert (expected.packages, expected.config) == (
        ("nginx", "apache2-utils"),
        {"A": "y", "B": "n"},
    )
    crlf_data = ("\n" + SCRIPT).replace("\n", "\r\n").encode("utf-8-sig")
    assert load_benchmark_file(tmp_path, "web.SH", crlf_data) == expected


@pytest.mark.parametrize(
    ("name", "data", "expected_message"),
    [
        ("a.sh", b"# packges: nginx\ntrue", "unknown key 'packges'"),
        ("a.sh", b"# config: AUDIT\ntrue", "CONFIG_NAME=y"),
        ("a.sh", b"# cpus: 0\ntrue", "from 1 to 64"),
        ("a.sh", b" \n", "is empty"),
        ("a.sh", "true".encode("utf-16"), "not UTF-8"),
        ("a.c", b"// probe: ../../secret\n", "only a built-in"),
        ("a.txt", b"true", "neither a C file nor a script"),
        ("a b.sh", b"true", "cannot be a benchmark's name"),
        ("switch.sh", b"true", "cannot be a benchmark's name"),
    ],
)
def test_an_invalid_file_is_rejected(tmp_path, name, data, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_benchmark_file(tmp_path, name, data)


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(InputError) as exception_info:
        benchmark_catalog.load_benchmarks(["syscal"], "", None)
    assert "Did you mean syscall?" in exception_info.value.hint


def test_built_in_benchmarks_have_summaries_and_share_one_build():
    benchmarks = {
        benchmark.name: benchmark for benchmark in benchmark_catalog.load_built_in_benchmarks()
    }
    assert all(benchmark.summary for benchmark in benchmarks.values())
    assert benchmarks["syscall"].build == benchmarks["static-key"].build != ""
    assert benchmarks["switch-tail"].probe
    assert not benchmarks["switch-thread"].build


@pytest.mark.parametrize("text", ["48K:12:64", " 48 KiB, 12, 64", "49152:12:64"])
def test_a_geometry_is_a_setting_and_an_option(text):
    parsed = settings.parse_settings(f'icache = "{text}"'.encode())
    assert target_matrix.create_job_options(Request(), parsed).icache == CacheGeometry(
        49152, 12, 64
    )
    assert target_matrix.create_job_options(
        Request(icache="1m:16:128"), parsed
    ).icache == CacheGeometry(2**20, 16, 128)


@pytest.mark.parametrize("text", ["32K", "48K:8:64", "32K:0:64", "32K:8:48", "8M:8:64", "0:8:64"])
def test_an_invalid_geometry_is_rejected(text):
    with pytest.raises(InputError, match="--icache"):
        settings.parse_geometry(text, "--icache")


def test_appends_give_distinct_ids_that_are_safe_directory_names():
    values = ["", "spectre_v2_user=on", "a b", "a/b", "../..", "x" * 99, "x" * 100]
    ids = [
        spec.id
        for spec in target_matrix.expand_appends(
            [TargetSpec("arm64")], Request(append=tuple(values))
        )
    ]
    assert ids[:2] == ["arm64-gcc-lean", "arm64-gcc-lean-spectre_v2_user=on"]
    assert len(set(ids)) == len(values)
    assert all(re.fullmatch(r"[\w.=-]{1,70}", name) for name in ids)
    assert target_matrix.get_append_axis(Request(append=("a", " a "))) == ()
    assert (
        len(
            target_matrix.expand_appends(
                [TargetSpec("arm64", boot=False)], Request(append=tuple(values))
            )
        )
        == 1
    )


@pytest.mark.parametrize(
    "tail", ["return finish_task_switch(prev);", "rq = tail_inline(prev,\n\t\t1);\n\treturn rq;"]
)
def test_the_probe_covers_all_statements_after_switch_to(tail):
    probed_source = switch_probe.insert_probe(CORE_TEMPLATE.replace("TAIL", tail), "DEFINITIONS")
    assert "DEFINITIONS\nstatic __always_inline struct rq *\n" in probed_source
    assert probed_source.endswith(f"barrier();\n\n{{ KXLAB_PROBE;\n\t{tail}\n}}}}\n")


@pytest.mark.parametrize("text", [CORE_TEMPLATE.replace("TAIL", "return (prev);"), "int x;\n"])
def test_a_probe_without_an_insertion_point_raises_an_error(text):
    with pytest.raises(KxlabError, match="switch_to"):
        switch_probe.insert_probe(text, "")


def test_layouts_preserve_order_and_alignment_and_are_shared_by_both_sides():
    names = [f"f{index}" for index in range(2000)]
    shifts = layout.compute_shifts(names, 16, CacheGeometry()).astype(np.int64)
    assert not shifts[:, 0].any()
    assert len({tuple(column) for column in shifts.T}) == layout.PERTURBED_LAYOUT_COUNT + 1
    assert not (shifts % 16).any()
    gaps = np.diff(shifts, axis=0)
    assert gaps.min() == 0
    assert 0 < gaps.max() < 4096
    extended_shifts = layout.compute_shifts(["new", *names], 16, CacheGeometry()).astype(np.int64)
    assert (np.diff(extended_shifts, axis=0)[1:] == gaps).all()


def test_a_trend_requires_disjoint_ranges():
    assert classify_trend((10, 12), (12.1, 13)) is Trend.MORE
    assert classify_trend((10, 12), (8, 9.9)) is Trend.FEWER
    assert (
        classify_trend((10, 12), (12, 20)) is classify_trend((0, 0), (0, 0)) is Trend.WITHIN_SPREAD
    )


def create_simulated_bench(base, patched):
    def create_comparison(base_misses, patched_misses):
        return CacheComparison(
            Sides(
                CacheStatistics(base, 90, base_misses), CacheStatistics(patched, 95, patched_misses)
            ),
            classify_trend(base_misses, patched_misses),
        )

    kernel, user = (
        create_comparison((10, 11, 12), (13, 14, 15)),
        create_comparison((0, 0, 0), (0, 0, 0)),
    )
    simulation = Simulation(CacheGeometry(), kernel, user)
    return Bench(Sides(base, patched), "request", benchmark="web", simulation=simulation)


def create_bench_target(**fields):
    target = results.create_target(plans=("smoke",))
    switches = {"switch-thread": results.create_bench(600.0, 600.0)} | target.bench
    return replace(target, bench=switches | fields.pop("bench", {}), **fields)


def test_the_budget_applies_only_to_default_benchmarks():
    benches = {
        "web": create_simulated_bench(1000.0, 2000.0),
        "switch-thread": results.create_bench(600.0, 700.0),
    }
    result = BenchCheck().evaluate_target(BenchEvidence(TargetDetails(bench=benches)), Policy())
    assert [finding.key for finding in result.findings] == ["bench:switch-thread"]


@pytest.mark.parametrize("report_module", [terminal, markdown, html])
def test_every_report_labels_counted_and_simulated_values(report_module):
    target = create_bench_target(
        requested_benchmarks=("web",), bench={"web": create_simulated_bench(1000.0, 2000.0)}
    )
    text = " ".join(
        report_module.render_report(results.create_passing_result(targets=(target,)))
        .replace("`", "")
        .split()
    )
    for phrase in ("Counted under emulation", "Simulated L1i misses", "not measured", "32 KiB"):
        assert phrase in text
    for cell in ("11.00 (10.00-12.00)", "14.00 (13.00-15.00)", "+27.27%", "11.0 (-4.0)"):
        assert cell in text


@pytest.mark.parametrize(
    ("baseline_mitigation", "expected_text"),
    [("Vulnerable", "x=on changed spectre_v2"), ("Mitigation: IBPB", "x=on changed no mitigation")],
)
def test_the_report_lists_mitigations_changed_by_a_parameter(baseline_mitigation, expected_text):
    boot = Boot("smoke", Outcome.PASS, facts={"vulnerability.spectre_v2": "Mitigation: IBPB"})
    target = create_bench_target(
        append="x=on",
        boots=results.create_equal_sides((boot,)),
        mitigations_without={"spectre_v2": baseline_mitigation},
    )
    text = terminal.render_report(results.create_passing_result(targets=(target,)))
    assert expected_text in text
    assert "spectre_v2: Mitigation: IBPB" in text
