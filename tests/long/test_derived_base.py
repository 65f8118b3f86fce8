"""A base that is derived from patched has the loaded sections of a clean build."""

import re
import subprocess
from collections import Counter
from random import Random

import pytest

from kxlab.build import derived_base
from kxlab.build.elf_comparison import read_loaded_sections
from kxlab.model.base import Sides
from kxlab.model.spec import TargetSpec
from kxlab.source.outline import Outline
from support.counting import build_side, open_change
from support.kernels import DEFAULT_ARCHES, read_original_source

PATCH_COUNT = 8  # for each architecture
DEPENDENT_COUNTS = range(4, 10)  # of an edited header: patched compiles every dependent


def force_inlining(lines, function):
    lines[function.first_line] = lines[function.first_line].replace("inline", "__always_inline", 1)


def edit_body(lines, function):
    lines[function.body_line] += ' asm volatile("nop");'


def add_statement(lines, function):
    lines[function.body_line] += "\n\tbarrier();"


def shift_lines(lines, function):
    lines[function.first_line] = f"\n\n{lines[function.first_line]}"


def advance_counter(lines, function):
    lines[function.body_line] += '\n\tcompiletime_assert(1, "");'


def redefine_macro(lines, function):
    lines[function.last_line] += (
        '\n#undef barrier\n#define barrier() asm volatile("nop":::"memory")'
    )


EDITORS = force_inlining, edit_body, add_statement, shift_lines, advance_counter, redefine_macro


def list_inline_functions(path):
    outline = Outline(path, read_original_source(path))
    return [
        function
        for function in outline.functions
        if outline.code[function.first_line].startswith("static inline ")
        and outline.code[function.body_line] == "{"
    ]


def list_editable_headers(kernel):
    command = ["grep", "-rohE", "--include=.*.o.cmd", r"^  /kxlab/src/\S+\.h ", "."]
    output = subprocess.check_output(command, cwd=kernel.output_directory, text=True)
    counts = Counter(re.findall(r"/kxlab/src/(\S+)", output))
    paths = (x for x, count in counts.items() if count in DEPENDENT_COUNTS and ".." not in x)
    return sorted(path for path in paths if len(list_inline_functions(path)) >= 3)


def create_edit(path, editor, random):
    text = read_original_source(path)
    lines = ["", *text.split("\n")]
    for function in random.sample(list_inline_functions(path), 2):
        editor(lines, function)
    return path, text, "\n".join(lines[1:])


def derive_base(host, spec, sources, monkeypatch):
    """Derive base although the cache has it."""
    get_cached_build = host.builder.get_cached_build

    def hide_base(configuration, source, make_targets=()):
        is_hidden = source.id == sources.base.id and not make_targets
        return None if is_hidden else get_cached_build(configuration, source, make_targets)

    monkeypatch.setattr(host.builder, "get_cached_build", hide_base)
    monkeypatch.setattr(derived_base, "_count_stale_outputs", lambda *_: 0)
    configuration = host.create_build_configuration(spec, sources.base)
    progress = Sides(lambda _: None, lambda _: None)
    return derived_base.build_derived_base(host.builder, configuration, sources, progress)


@pytest.mark.parametrize("arch", DEFAULT_ARCHES)
def test_seeded_header_edits(tmp_path, arch, monkeypatch):
    spec, random, derived_count = TargetSpec(arch), Random(arch), 0
    with open_change(tmp_path) as (host, resolved):
        clean_base = build_side(host, spec, resolved.sources, resolved.sources.base)
    headers = list_editable_headers(clean_base)
    for index in range(PATCH_COUNT):
        editors = EDITORS[index % 4], random.choice(EDITORS)
        paths = random.sample(headers, 2)
        edits = [create_edit(*pair, random) for pair in zip(paths, editors, strict=True)]
        with open_change(tmp_path, edits) as (host, resolved):
            base = derive_base(host, spec, resolved.sources, monkeypatch)
            skipped_count = len(base.metadata.skipped_objects) if base else 0
            print(arch, *paths, *(x.__name__ for x in editors), f"skips {skipped_count} objects")
            if base:
                derived_count += 1
                sections = [read_loaded_sections(kernel.vmlinux) for kernel in (base, clean_base)]
                is_identical = sections[0] == sections[1]
                assert is_identical
    assert derived_count >= PATCH_COUNT // 2
