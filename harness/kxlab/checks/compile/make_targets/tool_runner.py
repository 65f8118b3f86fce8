"""Runs a stand-alone Makefile of tools/, such as that of a kselftest collection.

Many of these Makefiles write next to their sources. They therefore run in a link tree: a directory
in the output that has a symbolic link to each file of tools/, and to the rest of the source.
"""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from posixpath import basename, normpath, relpath, splitext

from kxlab import process
from kxlab.build.object_compiler.compiler import ObjectCompiler
from kxlab.build.object_compiler.listing import is_safe_path
from kxlab.build.workspace import BuildWorkspace
from kxlab.cache import walk_directory
from kxlab.checks.compile.make_targets import paths
from kxlab.checks.compile.make_targets.diagnostics import parse_log
from kxlab.checks.compile.make_targets.job import BuildSystem, Job, JobOutcome
from kxlab.guest.userland_compiler import SELFTESTS_DIRECTORY

PERF_DIRECTORY = "tools/perf"
# A collection with this variable passes its compiler flags to the subdirectories that it names.
SUBTARGETS_VARIABLE = re.compile(r"(?m)^(\w+_SUBTARGETS) *\?=")

_LINK_TREE = "kxlab-tree"
_SET_LINK_TREE = f'T="$O/{_LINK_TREE}"'
_CREATE_LINK_TREE = (
    f'{_SET_LINK_TREE} && mkdir "$T" && cp -as "$S/tools" "$T" && ln -s "$O/usr" "$T" && '
    'for F in "$S"/*; do test -e "$T/${F##*/}" || ln -s "$F" "$T"; done'
)
# gcc appends the dependencies of a compile to this file, unless an option names another.
# DEPENDENCIES_OUTPUT would list the source too, but makes a missing system header a warning.
_DEPENDENCY_FILE = "kxlab.d"
_PERF_OBJECT_SUFFIXES = frozendict({".c": ".o", ".S": ".o", ".l": "-flex.o", ".y": "-bison.o"})
_FAILED_TARGET = re.compile(r"\*\*\* \[(?:.*: )?(\S+)\] Error")
_QUERY_GOAL = "targets.kxlab-query"
_DATABASE_RULE = re.compile(r"(?m)^([\w./+-]+):([^=\n]*)$")
_SOURCE_SUFFIXES = (".c", ".S", ".cc", ".cpp")


def find_compiler(compiler: ObjectCompiler, job: Job) -> str:
    """The name of the C compiler for `job`."""
    if job.build_system is BuildSystem.HOST_TOOL:
        variables = compiler.prepared.configuration.toolchain.make_variables
        return dict(variable.split("=", 1) for variable in variables)["HOSTCC"]
    return compiler.arch.userland.cc or f"{compiler.arch.kernel.cross_compile}gcc"


def run_job(compiler: ObjectCompiler, job: Job) -> JobOutcome:
    if not compiler.read_file(f"{job.directory}/Makefile"):
        return JobOutcome()
    make_command = _format_make_command(compiler, job)
    with compiler.open_workspace(with_uapi_headers=True) as workspace:
        sandbox = workspace.sandbox
        directory = process.find_program(find_compiler(compiler, job)).parent
        workspace.sandbox = replace(
            sandbox, toolchain_directories=(*sandbox.toolchain_directories, directory)
        )
        workspace.run_make_script(f"{_CREATE_LINK_TREE} && make --version")
        if job.directory == PERF_DIRECTORY:
            goals = _select_perf_goals(compiler, job)
        else:
            goals = _select_goals(workspace, job, make_command)
        make_command = " ".join([make_command, "-k", *goals])
        workspace.log.clear()
        ok = workspace.run_make_script(
            f'{_SET_LINK_TREE} && SUNPRO_DEPENDENCIES="$O/{_DEPENDENCY_FILE}" {make_command}'
        )
        workspace.sanitize_output()

        def resolve_path(path: str) -> str:
            path = path.removeprefix(f"{sandbox.source_mount_point}/")
            path = path.removeprefix(f"{sandbox.output_mount_point}/{_LINK_TREE}/")
            return _resolve_path(compiler, job, path)

        log = workspace.log_text.replace(f"{_LINK_TREE}/", "")
        errors, warnings = parse_log(log, ok, resolve_path)
        units = list(_read_translation_units(sandbox.output_directory, job))
    resolved_paths = {name: resolve_path(name) for name in set().union(*units)}
    failed_stems = {_get_stem(target) for target in _FAILED_TARGET.findall(log)}
    error_paths = {error.path for error in errors}
    # A program can compile and then fail to link.
    error_paths.update(
        path
        for path in resolved_paths.values()
        if not path.endswith(".h") and _get_stem(path) in failed_stems
    )
    compiled_paths = set()
    for unit in units:
        unit_paths = {resolved_paths[name] for name in unit}
        if unit_paths.isdisjoint(error_paths):
            compiled_paths |= unit_paths
    if ok:
        # Not every compiler and generator records its inputs.
        object_stems = {_get_stem(goal) for goal in goals if goal.endswith(".o")}
        compiled_paths.update(
            path
            for path in job.sources
            if _get_stem(path) in object_stems or path.endswith((".l", ".y"))
        )
    return JobOutcome(
        errors=errors,
        warnings=warnings,
        compiled_paths=frozenset(compiled_paths),
        uses_host_libraries=True,
        make_arguments=("headers",),
        replay_command=f"{_CREATE_LINK_TREE} && {make_command}",
    )


def _format_make_command(compiler: ObjectCompiler, job: Job) -> str:
    """A shell command, in which $T is the link tree."""
    directory = f'"$T"/{shlex.quote(job.directory)}'
    arguments = [f"CC={find_compiler(compiler, job)}", "WERROR=0"]
    if job.build_system is BuildSystem.TARGET_TOOL:
        kernel = compiler.arch.kernel
        arguments += [f"ARCH={kernel.source}", f"CROSS_COMPILE={kernel.cross_compile}"]
    if job.directory == PERF_DIRECTORY:
        # Without these options, a library that the host lacks stops the build of every object.
        arguments += ["-f", "Makefile.perf", "NO_LIBTRACEEVENT=1", "NO_JEVENTS=1", "NO_LIBPYTHON=1"]
        arguments += ["NO_LIBBPF=1"] * all("bpf" not in path for path in job.sources)
    if variable := SUBTARGETS_VARIABLE.search(compiler.read_file(f"{job.directory}/Makefile")):
        names = [relpath(path, job.directory).partition("/") for path in job.sources]
        if all(separator for _, separator, _ in names):
            arguments.append(f"{variable[1]}={' '.join(sorted({name for name, *_ in names}))}")
    command = f"make -C {directory} {shlex.join(arguments)}"
    if job.directory.startswith(f"{SELFTESTS_DIRECTORY}/"):
        command += f' OUTPUT={directory} KHDR_INCLUDES="-isystem $O/usr/include"'
    return command


def _select_perf_goals(compiler: ObjectCompiler, job: Job) -> list[str]:
    """perf is too large for its default goal, and has a pattern rule for single objects."""
    goals = {"prepare"}
    for path in filter(compiler.read_file, job.sources):
        stem, suffix = splitext(relpath(path, job.directory))
        if suffix in _PERF_OBJECT_SUFFIXES and is_safe_path(stem):
            goals.add(stem + _PERF_OBJECT_SUFFIXES[suffix])
    return sorted(goals)


def _select_goals(workspace: BuildWorkspace, job: Job, make_command: str) -> list[str]:
    """A shell word for each source's program or object.

    The result is empty, for the default goal, if the Makefile has no target for some source.
    """
    if not all(path.endswith(_SOURCE_SUFFIXES) for path in job.sources):
        return []
    query = shlex.join(["-pq", "--eval=%.kxlab-query: ;", _QUERY_GOAL])
    workspace.run_make_script(f"{_SET_LINK_TREE} && {make_command} {query}")
    directory = f"{_LINK_TREE}/{job.directory}/"
    rules = {
        target: prerequisites.split()
        for target, prerequisites in sorted(_DATABASE_RULE.findall(workspace.log_text))
        if is_safe_path(target)
    }
    goals = set()
    for path in job.sources:
        source = relpath(path, job.directory)
        stem = splitext(source)[0]
        # A program is preferred to its object, because its link finds undefined symbols.
        names = (stem, f"{stem}_64", f"{stem}.o", f"{basename(stem)}.bpf.o")
        candidates = [prefix + name for prefix in (directory, "") for name in names]
        candidates += [target for target in rules if source in rules[target]]
        if not (goal := next(filter(rules.__contains__, candidates), "")):
            return []
        goals.add(re.sub(f"^{_LINK_TREE}/", '"$T"/', goal))
    return sorted(goals)


def _get_stem(path: str) -> str:
    return basename(path).partition(".")[0]


def _read_translation_units(output_directory: Path, job: Job) -> Iterator[set[str]]:
    """The input files of each compile, as the compiler named them."""
    files = [
        Path(item.path)
        for item in walk_directory(output_directory / _LINK_TREE)
        if item.name.endswith((".d", ".o.cmd"))
    ]
    main_files = [path for path in job.sources if path.endswith(_SOURCE_SUFFIXES)]
    for file in filter(Path.is_file, [output_directory / _DEPENDENCY_FILE, *files]):
        for rule in file.read_text(errors="replace").replace("\\\n", " ").split("\n"):
            if not rule.startswith(("cmd_", "savedcmd_", "source_", "#")):
                unit = set(filter(paths.COMPILER_INPUT.fullmatch, rule.split()))
                if file.name == _DEPENDENCY_FILE:
                    stem = _get_stem(rule.partition(":")[0])
                    unit.update(path for path in main_files if _get_stem(path) == stem)
                yield {name for name in unit if not name.startswith("/usr/")}


def _resolve_path(compiler: ObjectCompiler, job: Job, path: str) -> str:
    """`path` is relative to the source root, to the job's directory, or to that of a sub-make."""
    source_store = compiler.builder.source_store
    subdirectories = sorted({source.rpartition("/")[0] for source in job.sources})
    for directory in (job.directory, ".", *subdirectories):
        candidate = normpath(f"{directory}/{path}")
        if source_store.get_file(compiler.source, candidate):
            return candidate
    return normpath(path)
