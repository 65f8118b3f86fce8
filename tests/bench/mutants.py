"""Plants seeded one-line mutations in system call code, and counts those that kxlab fails.

    mutants.py [--out DIRECTORY] [--seed N] [--count N] [--no-sanitize]

A mutant counts if it compiles, changes x86_64's wide kernel and passes the smoke tests there. It
then meets parts of a default run on x86_64, cheapest first, until one fails it. The other
architectures and checks are left out, so the figure is a lower bound. DIRECTORY keeps the results,
and a second run continues from them.
"""

import argparse
import json
import os
import random
import shutil
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest import mock

from msgspec.structs import replace
from mutation_operators import list_mutations
from program_coverage import MUTATED_FILES, list_compiled_files, load_line_table

from kxlab.analysis import footprint
from kxlab.cache import Cache
from kxlab.checks.syscalls import confirmation
from kxlab.checks.wide_targets import SANITIZER_PROFILE, WIDE_PROFILE
from kxlab.context import boots
from kxlab.context.host_resources import open_host_resources
from kxlab.context.job import Job
from kxlab.context.kernel_pair import KernelPair
from kxlab.context.programs import search
from kxlab.context.target_context import TargetContext
from kxlab.model.base import Sides
from kxlab.model.policy import Policy
from kxlab.model.spec import TargetSpec
from kxlab.pipeline.target_runner import TargetRunner
from kxlab.rootfs import RootSpec
from kxlab.source.hunks import diff_sources
from kxlab.source.resolution import SourceOptions, resolve_sources
from kxlab.workloads.options import JobOptions

WIDE_SPEC = TargetSpec("x86_64", profile=WIDE_PROFILE)
EXCLUDED_RESULTS = ("does not compile", "same code", "fails the smoke tests")
SURVIVES = "survives"


@contextmanager
def open_runner(directory, cpu_count):
    """Yields a runner, and a job that compares base with itself."""
    with Cache() as cache, open_host_resources(cache, cpu_count) as host:
        base = resolve_sources(SourceOptions(), host.source_store, None).sources.base
        job = Job(WIDE_SPEC, Sides(base, base), (), JobOptions())
        yield TargetRunner(host, Policy(), lambda _: None, directory), job


def list_mutants(directory, seed):
    """(path, line number, new text), in a seeded order. Each compiled line is equally likely."""
    generator, mutants = random.Random(seed), []
    with open_runner(directory, 0) as (runner, job), runner.open_workspace(job) as workspace:
        context = TargetContext(workspace, "mutants")
        kernel = context.build_kernel(job.sources.base).result()
        for path in list_compiled_files(kernel, MUTATED_FILES):
            lines = runner.host.source_store.read_text(kernel.source, path).split("\n")
            table = load_line_table(context, kernel, path)
            for number in sorted({number for numbers in table.values() for number in numbers}):
                # Debug information sometimes names a line of another file.
                if number <= len(lines) and (mutations := list_mutations(lines[number - 1])):
                    mutants.append((path, number, generator.choice(mutations)))
    generator.shuffle(mutants)
    return mutants


def apply_mutation(store, job, path, number, text):
    file = store.get_file(job.sources.base, path)
    lines = file.data.decode().split("\n")
    old_text, lines[number - 1] = lines[number - 1], text
    changes = {path: replace(file, data="\n".join(lines).encode())}
    sources = Sides(job.sources.base, store.derive_source(job.sources.base, changes))
    hunks = diff_sources(sources.base, sources.patched, store)
    return replace(job, sources=sources, hunks=hunks), old_text


def find_exclusion(runner, job):
    with runner.open_workspace(job) as workspace:
        context = TargetContext(workspace, "mutants")
        base, patched = (context.build_kernel(x).result() for _, x in job.sources.items())
        if not patched.ok:
            return EXCLUDED_RESULTS[0]
        if not footprint.find_changed_objects(Sides(base, patched)):
            return EXCLUDED_RESULTS[1]
        environment = boots.create_environment(context, KernelPair(base, patched), RootSpec())
        plan = replace(environment.plan, trace=False)
        boot = context.run_guest(patched, environment, plan).result().boot
        return None if boot.outcome == "pass" else EXCLUDED_RESULTS[2]


def run_stages(runner, job, uses_sanitizers):
    """The first stage that has a finding, and that finding's message."""
    stages = [
        ("the corpus", replace(job, checks=("syscalls",)), ()),
        ("directed programs", replace(job, checks=("syscalls",)), search.ROUND_SIZES),
    ]
    if uses_sanitizers:
        spec = replace(WIDE_SPEC, profile=SANITIZER_PROFILE)
        stages.append(
            ("sanitize", replace(job, spec=spec, checks=("sanitize",)), search.ROUND_SIZES)
        )
    for name, stage_job, round_sizes in stages:
        # Later rounds of minimization only shorten a finding. The label separates cached results.
        with (
            mock.patch.object(search, "ROUND_SIZES", round_sizes),
            mock.patch.object(confirmation, "_MAX_MINIMIZATION_ROUNDS", 1),
            mock.patch.object(confirmation, "_MAX_PROGRAMS_PER_ROUND", 0),
        ):
            target = runner.run_target(replace(stage_job, label=name.replace(" ", "-")))
        if target.findings:
            return name, target.findings[0].message
    return SURVIVES, " ".join([str(target.verdict), *(str(x.level) for x in target.coverage)])


def evaluate_mutant(directory, index, mutant, uses_sanitizers):
    log_directory = directory / f"logs-{index}"
    log_directory.mkdir(exist_ok=True)
    with open_runner(log_directory, 1) as (runner, job):
        job, old_text = apply_mutation(runner.host.source_store, job, *mutant)
        if exclusion := find_exclusion(runner, job):
            result, message = exclusion, ""
        else:
            result, message = run_stages(runner, job, uses_sanitizers)
    with Cache() as cache:
        # A hundred kernels would evict the bases.
        for key in cache.list_keys("builds"):
            if key.endswith(job.sources.patched.id):
                cache.discard_entry(cache.get_entry("builds", key, peek=True))
    shutil.rmtree(log_directory)
    path, number, text = mutant
    record = {"index": index, "line": f"{path}:{number}", "result": result, "message": message}
    return record | {"old": old_text.strip(), "new": text.strip()}


def select_counted(records):
    return [x for _, x in sorted(records.items()) if x["result"] not in EXCLUDED_RESULTS]


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--out", type=Path, default=Path("mutant-results"))
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--no-sanitize", action="store_true")
    arguments = parser.parse_args()
    directory = arguments.out.absolute()
    directory.mkdir(parents=True, exist_ok=True)
    results_path = directory / f"seed-{arguments.seed}.jsonl"
    results_path.touch()
    records = {x["index"]: x for x in map(json.loads, results_path.read_text().splitlines())}
    mutants = list_mutants(directory, arguments.seed)
    indices = (index for index in count() if index not in records)
    worker_count, pending = os.process_cpu_count(), set()
    with ProcessPoolExecutor(worker_count, max_tasks_per_child=1) as pool:
        while missing_count := max(arguments.count - len(select_counted(records)), 0):
            while len(pending) < min(worker_count, missing_count):
                index = next(indices)
                task = directory, index, mutants[index], not arguments.no_sanitize
                pending.add(pool.submit(evaluate_mutant, *task))
            done, pending = wait(pending, return_when=FIRST_COMPLETED)
            for record in (future.result() for future in done):
                records[record["index"]] = record
                with results_path.open("a") as file:
                    print(json.dumps(record), file=file)
                print("{line}: {old} => {new}: {result}".format(**record), flush=True)
    counted = select_counted(records)
    print(dict(Counter(record["result"] for record in records.values())))
    print(f"{sum(x['result'] != SURVIVES for x in counted)} of {len(counted)} mutants fail")


if __name__ == "__main__":
    main()
