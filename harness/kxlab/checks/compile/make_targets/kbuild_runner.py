"""Runs kbuild directly in a directory that single targets may not reach."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from posixpath import basename, dirname, normpath, splitext

from msgspec.structs import replace

from kxlab.build.object_compiler.compiler import ObjectCompiler
from kxlab.build.object_compiler.listing import is_safe_path
from kxlab.build.workspace import BuildWorkspace
from kxlab.checks.compile.make_targets import paths
from kxlab.checks.compile.make_targets.diagnostics import parse_log
from kxlab.checks.compile.make_targets.job import Job, JobOutcome
from kxlab.model.records import Diagnostic

UAPI_DIRECTORY = "usr/include"

_QUERY_RULE = (
    "%.kxlab-query: ; @:"
    "$(info kxlab targets $(targets) $(always-y) $(extra-y) $(real-obj-y) $(real-obj-m) $(lib-y))"
    "$(info kxlab programs $(host-csingle) $(host-cobjs) $(host-cxxobjs)"
    " $(user-csingle) $(user-cobjs))"
    "$(foreach dtb,$(multi-dtb-y),"
    "$(info kxlab composite $(dtb) $(addprefix $(obj)/,$($(notdir $(dtb:.dtb=-dtbs))))))"
)
_QUERY_OUTPUT = re.compile(r"(?m)^kxlab (\w+) (.*)")
_OUTPUT_SUFFIXES = frozendict(
    {".dts": ".dtb", ".dtso": ".dtbo", ".l": ".lex.o", ".y": ".tab.o", ".dtb": ".dtb"}
    | {".dtbo": ".dtbo", ".c": ".o", ".cc": ".o", ".S": ".o"}
)
# x86's boot code includes headers with addresses from linked images. Constants replace those.
# header.S defines the names that contain "_extra" itself.
_DEFINE_ADDRESSES = (
    "cat $(srctree)/$(obj)/*.[cS] | grep -ow '[VZ]O_[a-z0-9_]*' | sort -u | grep -v _extra"
    " | sed 's/.*/$(pound)define & 0/; /efi64_stub_entry/s/0$$/0x200/' >$@"
)
_DIRECTORY_ARGUMENTS = frozendict(
    {
        # A host program compiles even if the config does not need it.
        "scripts": ("hostprogs-always-m=$(hostprogs-always-)",),
        "arch/x86/boot": (
            "--old-file=arch/x86/boot/compressed/vmlinux",
            f"cmd_zoffset={_DEFINE_ADDRESSES}; touch $(obj)/voffset.h",
        ),
        "arch/x86/boot/compressed": (
            "--old-file=vmlinux",
            f"cmd_voffset={_DEFINE_ADDRESSES}",
            # sev.c includes a file that the build of vmlinux generates.
            "--eval=arch/x86/boot/compressed/sev.o: | kxlab-inat-tables",
            "--eval=kxlab-inat-tables: ; @$(MAKE) -f $(srctree)/scripts/Makefile.build"
            " obj=arch/x86/lib arch/x86/lib/inat-tables.c",
        ),
    }
)


@dataclass(frozen=True)
class _Listing:
    """What a directory's Makefile builds under the config."""

    targets: frozenset[str]
    programs: frozenset[str]  # host programs and user programs, or their objects
    composites: dict[str, list[str]]  # the base and the overlays of each composite device tree


def run_job(compiler: ObjectCompiler, job: Job, extra_warnings: bool) -> JobOutcome:
    """`extra_warnings` selects W=1."""
    with compiler.open_workspace(with_uapi_headers=True) as workspace:
        options = (f"obj={job.directory}", *_DIRECTORY_ARGUMENTS.get(job.directory, ()))
        query = (*options, f"--eval={_QUERY_RULE}", "targets.kxlab-query")
        is_parsed = compiler.run_kbuild(workspace, *query)
        listing = _parse_listing(workspace.log_text)
        goals = sorted(set(filter(is_safe_path, _select_goals(compiler, job, listing))))
        if is_parsed and not goals:
            return JobOutcome()
        arguments = (*options, *goals)
        ok = False
        if is_parsed:
            workspace.log.clear()
            if extra_warnings:
                ok = compiler.run_kbuild(workspace, *arguments)
            else:
                ok = workspace.run_make_in_output("-o", "prepare", *_wrap_arguments(arguments))
        workspace.sanitize_output()
        errors, warnings = parse_log(workspace.log_text, ok, paths.resolve_dtc_prefix)
        compiled_paths = {path for goal in goals for path in _read_dependencies(workspace, goal)}
    if job.directory == UAPI_DIRECTORY:
        originals = {f"{_get_exported_stem(path)}.h": path for path in job.sources}
        compiled_paths = {originals[path] for path in compiled_paths if path in originals}
        errors = tuple(_locate_in_original(each, originals) for each in errors)
        warnings = tuple(_locate_in_original(each, originals) for each in warnings)
    if ok:
        # lex and yacc sources are not in the dependencies of their objects.
        compiled_paths.update(path for path in job.sources if path.endswith((".l", ".y")))
    return JobOutcome(
        errors=errors,
        warnings=warnings,
        compiled_paths=frozenset(compiled_paths),
        uses_host_libraries=not listing.programs.isdisjoint(goals),
        make_arguments=("W=1", *_wrap_arguments(arguments)),
    )


def _parse_listing(log: str) -> _Listing:
    lists: dict[str, frozenset[str]] = {"targets": frozenset(), "programs": frozenset()}
    composites = {}
    for kind, operands in _QUERY_OUTPUT.findall(log):
        names = [normpath(name) for name in operands.split()]
        if kind == "composite" and names:
            composites[names[0]] = names[1:]
        else:
            lists[kind] = frozenset(names)
    return _Listing(lists["targets"], lists["programs"], composites)


def _select_goals(compiler: ObjectCompiler, job: Job, listing: _Listing) -> Iterator[str]:
    listed_targets = listing.targets | listing.programs
    for source in job.sources:
        stem, suffix = splitext(source)
        if job.directory == UAPI_DIRECTORY:
            goal = f"{_get_exported_stem(source)}.hdrtest"
        elif paths.MAKEFILE.fullmatch(source):
            yield from (name for name in listed_targets if _is_plain_object(compiler, name))
            continue
        elif source.endswith(".lds.S") or (suffix == ".c" and stem in listing.programs):
            goal = stem
        else:
            goal = stem + _OUTPUT_SUFFIXES.get(suffix, ".o")
        if goal in listed_targets:
            yield goal
            yield from (name for name, parts in listing.composites.items() if goal in parts)


def _is_plain_object(compiler: ObjectCompiler, name: str) -> bool:
    """Whether `name` is an object with a source in the tree that embeds no linked image."""
    stem, suffix = splitext(name)
    text = compiler.read_file(f"{stem}.c") or compiler.read_file(f"{stem}.S")
    return suffix == ".o" and bool(text) and ".incbin" not in text


def _wrap_arguments(arguments: Sequence[str]) -> tuple[str, str]:
    """Arguments for the root Makefile, with which it passes `arguments` to Makefile.build."""
    operands = shlex.join(arguments).replace("$", "$$")
    recipe = f"@$(MAKE) -k -f $(srctree)/scripts/Makefile.build need-modorder=1 {operands}"
    return f"--eval=%.kxlab-goals: prepare ; {recipe}", "make.kxlab-goals"


def _read_dependencies(workspace: BuildWorkspace, goal: str) -> Iterator[str]:
    """kbuild writes the .cmd file of `goal` only after its command has succeeded."""
    file = workspace.sandbox.output_directory / dirname(goal) / f".{basename(goal)}.cmd"
    if not file.is_file():
        return
    source_root = f"{workspace.sandbox.source_mount_point}/"
    for operand in file.read_text(errors="replace").partition("\n")[2].split():
        path = paths.resolve_dtc_prefix(operand.removeprefix(source_root))
        if paths.COMPILER_INPUT.fullmatch(path):
            yield path


def _get_exported_stem(path: str) -> str:
    return paths.UAPI_HEADER.sub(rf"{UAPI_DIRECTORY}/\1", path)


def _locate_in_original(diagnostic: Diagnostic, originals: dict[str, str]) -> Diagnostic:
    """The export of a header removes lines, so the line number does not apply to the original."""
    return replace(diagnostic, path=originals.get(diagnostic.path, diagnostic.path), line=0)
