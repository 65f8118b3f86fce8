"""Measures what the generated programs execute, and whether they behave the same on every boot.

    program_coverage.py [--target ARCH:PROFILE] [--group NAME]... [--count N] [--disturb] [FILE...]

It prints the line coverage of the mutated files, or lists the lines of FILE that did not run. It
also lists the calls that never succeed and, with --disturb, the fields that vary between boots.
"""

import argparse
import sys
import tempfile
from collections import Counter, defaultdict
from fnmatch import fnmatch
from itertools import count, islice
from pathlib import Path

from kxlab.cache import Cache
from kxlab.context.host_resources import open_host_resources
from kxlab.context.job import Job
from kxlab.context.programs import runs as program_runs
from kxlab.context.target_context import TargetContext
from kxlab.context.target_workspace import TargetWorkspace
from kxlab.elf import Elf
from kxlab.model.base import Sides
from kxlab.model.spec import TargetSpec
from kxlab.source.resolution import SourceOptions, resolve_sources
from kxlab.workloads.options import JobOptions
from kxlab.workloads.syscall_programs import comparison, encoding, outcomes
from kxlab.workloads.syscall_programs.abi import load_abis
from kxlab.workloads.syscall_programs.descriptions import load_descriptions
from kxlab.workloads.syscall_programs.generator import (
    PROGRAMS_PER_WEIGHT,
    ProgramGenerator,
    list_enabled_groups,
)

MUTATED_FILES = (
    *(f"fs/{x}.c" for x in ("open", "read_write", "fcntl", "file", "namei", "pipe")),
    *(f"fs/{x}.c" for x in ("eventfd", "timerfd", "select", "locks")),
    *(f"kernel/{x}.c" for x in ("sys", "signal", "groups")),
    *(f"mm/{x}.c" for x in ("mmap", "mprotect", "mremap", "madvise", "mincore")),
    "ipc/*.c",
    "net/unix/*.c",
)


def list_compiled_files(kernel, patterns):
    objects = kernel.output_directory.rglob("*.o")
    paths = (str(x.relative_to(kernel.output_directory).with_suffix(".c")) for x in objects)
    return sorted(path for path in paths if any(fnmatch(path, x) for x in patterns))


def load_line_table(context, kernel, path):
    """The lines of `path`, inlined ones included, at each address of its functions."""

    def resolve_addresses():
        symbols = context.load_symbols(kernel)
        object_file = Elf(kernel.output_directory / Path(path).with_suffix(".o"))
        names = {x.name for x in object_file.decode_symbols(object_file.loaded_symbol_rows)}
        functions = (x for x in symbols.elf.functions if x.name in names)
        addresses = [a for x in functions for a in range(x.value, x.value + x.size)]
        return {
            address: [frame.line for frame in chain if frame.path == path and frame.line]
            for address, chain in symbols.resolve_inline_chains(addresses)
        }

    key = "line table", kernel.key, path
    return context.host.cache.get_or_compute("checks", key, dict[int, list[int]], resolve_addresses)


def print_coverage(context, kernel, run, listed_files):
    trace = context.load_trace(kernel, run.boots)
    workloads = trace.find_executed_addresses(trace.symbols.get_code_ranges(None))
    executed = {a for a, names in workloads.items() if not names <= {"boot", "machine"}}
    totals = Counter()
    for path in list_compiled_files(kernel, listed_files or MUTATED_FILES):
        table = load_line_table(context, kernel, path)
        compiled_lines = {line for lines in table.values() for line in lines}
        executed_lines = {line for address in executed & table.keys() for line in table[address]}
        totals.update(compiled=len(compiled_lines), executed=len(executed_lines))
        print(f"{path}: {len(executed_lines)} of {len(compiled_lines)} lines")
        source_lines = context.host.source_store.read_text(kernel.source, path).split("\n")
        for line in sorted(compiled_lines - executed_lines) if listed_files else ():
            print(f"  {line}: {source_lines[line - 1].strip()[:70]}")
    share = totals["executed"] / totals["compiled"]
    print(f"total: {totals['executed']} of {totals['compiled']} lines, {share:.1%}")


def print_failing_calls(generator, programs, run):
    results = defaultdict(Counter)
    for program_id, outcome in run.outcomes.items():
        program = programs[program_id]
        observations = outcomes.OutcomeDecoder(program, generator.abis[0]).decode_outcome(outcome)
        for index, call in enumerate(program.list_calls()):
            results[call.origin[0], call.name][observations[index].fields[outcomes.RESULT]] += 1
    for (index, name), counts in sorted(results.items()):
        if counts.total() >= 5 and all(result[0].isalpha() for result in counts):
            text = " ".join(generator.snippet_texts[index].split())[:60]
            print(f"never succeeds: {name} in {text!r}: {dict(counts.most_common(2))}")


def print_varying_fields(programs, runs, abi):
    examples = defaultdict(list)
    for key in runs[0].outcomes.keys() & runs[1].outcomes.keys():
        sides = Sides([runs[0].outcomes[key]], [runs[1].outcomes[key]])
        for difference in comparison.find_differences(programs[key], sides, abi):
            for name, values in difference.fields.items():
                examples[difference.subject, name].append((key, values))
    for (subject, name), [(key, values), *others] in sorted(examples.items()):
        example = f"program {key}: {values.base[:70]} / {values.patched[:70]}"
        print(f"varies {1 + len(others)} times: {subject}, {name}; {example}")


def measure_programs(context, arguments):
    kernel = context.build_kernel(context.job.sources.base).result()
    abis = load_abis(context.job.arch, context.host.cache, kernel.config)
    generator = ProgramGenerator(abis, list_enabled_groups(kernel.config))
    groups = load_descriptions().groups
    weight = sum(
        groups[x].weight
        for x in generator.groups
        if not arguments.group or groups[x].name in arguments.group
    )
    ids = (
        x
        for x in count()
        if not arguments.group or groups[generator.get_main_group(x)].name in arguments.group
    )
    ids = islice(ids, arguments.count or weight * PROGRAMS_PER_WEIGHT)
    programs = {x: generator.generate_program(arguments.seed, x) for x in ids}
    encoded = {key: encoding.encode_program(program, abis) for key, program in programs.items()}
    runs = []
    for disturbance in (0, 1) if arguments.disturb else (0,):
        plan = program_runs.create_program_plan(
            context, kernel, disturbance, traces_calls=not disturbance
        )
        runs.append(program_runs.run_programs(context, kernel, plan, encoded, abis[0]))
        print(f"{len(runs[-1].outcomes)} of {len(programs)} programs finished")
        for boot in (x.boot for x in runs[-1].boots if x.boot.outcome != "pass"):
            print(
                f"programs {[x.program_id for x in runs[-1].failures]}:\n{boot.log.text[-3000:]}",
                file=sys.stderr,
            )
    print_coverage(context, kernel, runs[0], arguments.files)
    print_failing_calls(generator, programs, runs[0])
    if arguments.disturb:
        print_varying_fields(programs, runs, abis[0])


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--target", default="x86_64:wide")
    parser.add_argument("--group", action="append")
    parser.add_argument("--count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--disturb", action="store_true")
    arguments = parser.parse_args()
    arch, profile = arguments.target.split(":")
    with Cache() as cache, open_host_resources(cache) as host, tempfile.TemporaryDirectory() as out:
        base = resolve_sources(SourceOptions(), host.source_store, None).sources.base
        job = Job(TargetSpec(arch, profile=profile), Sides(base, base), (), JobOptions())
        with TargetWorkspace(job, host, lambda _: None, Path(out)) as workspace:
            measure_programs(TargetContext(workspace, "syscalls"), arguments)


if __name__ == "__main__":
    main()
