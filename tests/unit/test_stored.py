"""Results of released schemas load without loss. Files in stored/ are synthetic and immutable."""

import json
from pathlib import Path

import msgspec
import pytest

from kxlab.evaluation.shard_merge import merge_shards
from kxlab.model.result import load_result
from support import mini

SCHEMA_1 = Path(__file__).parent / "stored/result-1.json"


def collect_nodes(value, path=()):
    if not isinstance(value, dict | list):
        return {(path, value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {(path, type(value))}.union(*(collect_nodes(item, (*path, key)) for key, item in items))


def test_loading_preserves_every_field():
    loaded = json.loads(msgspec.json.encode(load_result(SCHEMA_1)))
    assert collect_nodes(json.loads(SCHEMA_1.read_bytes())) - collect_nodes(loaded) == set()


@pytest.mark.parametrize("report_format", ["terminal", "markdown", "text", "junit", "html"])
def test_every_report_format_renders(tmp_path, report_format):
    completed = mini.run_kxlab(tmp_path, "report", SCHEMA_1, "--format", report_format)
    assert completed.returncode == 0
    text = " ".join(completed.stdout.replace("`", "").split())
    for expected in (
        "the kernel panicked",
        "the table is worth it",
        "no result for arm-gcc-lean",
    ):
        assert expected in text


def test_merging_it_keeps_its_findings_and_missing_results():
    stored = load_result(SCHEMA_1)
    merged = merge_shards({"stored": stored})
    assert merged.verdict == stored.verdict
    for old, new in zip(stored.targets, merged.targets, strict=True):
        assert (new.verdict, new.findings, new.accepted) == (
            old.verdict,
            old.findings,
            old.accepted,
        )
        assert new.missing_result_messages == old.missing_result_messages
