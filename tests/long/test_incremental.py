"""Incremental and quick builds of a real kernel match the corresponding full builds."""

import os
import random
from pathlib import Path

from support import kernels
from support.kernels import EXAMPLE_SERIES, SCHED_CORE_PATH, replay_build

TARGET_OPTIONS = ["--arch", "x86_64", "--accept-growth", "a test"]
STEP_COUNT = 8


def create_edits(constant):
    code = f'\tasm volatile("" : : "r"({constant}));\n'
    edits = [
        kernels.insert_before("\tkcov_finish_switch(current);\n", code, SCHED_CORE_PATH),
        kernels.insert_before("\treturn task_tgid_vnr(current);\n", code, "kernel/sys.c"),
    ]
    # The decompressor includes the first of these too.
    for path in ("lib/ctype.c", "kernel/time/tick-internal.h"):
        file_prefix = kernels.read_original_source(path)[:400]
        edits.append((path, file_prefix, f"extern int kxlab_{constant};\n{file_prefix}"))
    option = "config CC_VERSION_TEXT\n"
    new_option = f"config KXLAB_{constant}\n\tdef_bool y\n\n"
    return [*edits, kernels.insert_before(option, new_option, "init/Kconfig")]


def test_a_seeded_sequence_of_edits_reverts_config_changes_and_moves_of_base(tmp_path):
    generator, compiled_counts = random.Random(1), []
    for step in range(STEP_COUNT):
        directory = tmp_path / str(step)
        directory.mkdir()
        base_edit, *patch_edits = generator.sample(create_edits(generator.randrange(3)), 3)
        prereq = kernels.write_patch(directory / "moved.patch", base_edit)
        run = kernels.run_with_edits(
            directory, *patch_edits, options=[*TARGET_OPTIONS, "--prereq", prereq]
        )
        assert run.status == 0
        build = run.get_target("x86_64").build.patched
        compiled_counts.append((run.output_directory / build.log.path).read_text().count("  CC "))
    assert max(compiled_counts) < 100
    is_identical = (
        replay_build(build.log.replay, tmp_path).read_bytes()
        == Path(build.output_directory, "vmlinux").read_bytes()
    )
    assert is_identical


def test_the_example_qualifies_for_quick_and_matches_the_full_run(tmp_path):
    # A separate cache, because a full build of the example would leave nothing to skip.
    env, options = (
        os.environ | {"KXLAB_CACHE": str(tmp_path / "cache")},
        [*TARGET_OPTIONS, "--patch", EXAMPLE_SERIES],
    )
    # --quick needs a cached base.
    kernels.run_with_edits(
        tmp_path, kernels.insert_in_switch("\tbarrier();\n"), options=TARGET_OPTIONS, env=env
    )
    quick_target = kernels.run_with_edits(
        tmp_path, options=[*options, "--quick"], env=env
    ).get_target("x86_64")
    full_target = kernels.run_with_edits(tmp_path, options=options, env=env).get_target("x86_64")
    assert [(t.verdict, t.provisional) for t in (quick_target, full_target)] == [
        ("pass", True),
        ("pass", False),
    ]
    assert (quick_target.size.bytes, quick_target.bench) == (
        full_target.size.bytes,
        full_target.bench,
    )
    assert quick_target.boots.patched == full_target.boots.patched
