"""Proves, without building a kernel, that a change cannot affect a target's kernel.

A wrong proof passes a bad patch, so whatever is unknown counts as read by the build. Text only
refutes. What proves is kbuild's list of base's Makefiles and targets, with the include graph.
"""

import re
from collections.abc import Collection
from functools import cached_property, partial
from posixpath import basename, dirname

from kxlab.build import inputs, kconfig, logs
from kxlab.build.object_compiler.compiler import MakefileError
from kxlab.build.object_compiler.kbuild_inputs import list_kbuild_inputs
from kxlab.build.object_compiler.preparer import Preparer
from kxlab.context.kernel_inputs import KernelInputs, get_external_directory, is_device_tree
from kxlab.context.object_configs import get_default_config
from kxlab.context.target_context import TargetContext
from kxlab.model.language import Language, detect_language
from kxlab.source.kbuild import makefiles
from kxlab.source.referenced_prose import find_build_includers
from kxlab.source.search.include_graph import IncludeGraph

# Host programs, and the files that boot code, a vDSO, the EFI stub or a purgatory may borrow.
_UNPROVABLE_PATH = re.compile(
    r"[^/]+$|(arch|certs|drivers/firmware/efi|init|lib|rust|scripts|tools|usr)/"
)
# Only kbuild's descent builds these. They seem to include many headers, through their "trace.h".
_KVM_PATH = re.compile(r"arch/[^/]+/kvm/")
# With these, the build reads headers that no C file includes.
_HEADER_READING_OPTIONS = ("HEADERS_INSTALL", "IKHEADERS", "RUST")
_DEVICE_TREE_ALIASES = "scripts/dtc/include-prefixes/"
# Enabled on every bundled architecture, although no request names it.
_ASSUMED_OPTIONS = frozendict(MMU="y")


def prove_unaffected(context: TargetContext) -> kconfig.Options | None:
    """The target's config if both sides provably build the same kernel, and otherwise None."""
    return _UnaffectedProof(context).attempt_proof()


class _UnaffectedProof:
    def __init__(self, context: TargetContext) -> None:
        job = context.job
        self._context, self._arch, self._sources = context, job.arch, job.sources
        self._source_store = context.host.source_store
        self._configuration = context.host.create_build_configuration(job.spec, job.sources.base)
        self._paths = self._source_store.get_changed_paths(job.sources.base, job.sources.patched)
        self._graphs = [IncludeGraph(self._source_store, side) for _, side in job.sources.items()]

    def attempt_proof(self) -> kconfig.Options | None:
        """The steps are in the order of their cost."""
        requested_options = {**_ASSUMED_OPTIONS, **self._configuration.kconfig_request.options}
        if not self._paths or not all(map(self._is_provable, self._paths)):
            return None
        if self._is_any_built(self._paths, requested_options):
            return None
        code_paths = self._find_including_files()
        if code_paths is None or self._is_any_built(code_paths, requested_options):
            return None
        config = self._resolve_common_config()
        if not config or self._is_any_built(code_paths, config):
            return None
        paths = {x for x in self._paths | code_paths if detect_language(x) is not Language.KCONFIG}
        if paths and self._is_any_read(paths, config):
            return None
        return config

    def _is_provable(self, path: str) -> bool:
        """Whether `path` is of a kind for which the later steps are sound."""
        if path in self._links or any(
            not alias.startswith((_DEVICE_TREE_ALIASES, "tools/testing/"))
            for alias in inputs.find_symlink_aliases([path], self._links)
        ):
            return False
        language = detect_language(path)
        if language is Language.PROSE:
            is_exempt = all(hunk.exempt for hunk in self._context.job.hunks if hunk.path == path)
            return is_exempt and not any(
                find_build_includers(path, source, self._source_store)
                for _, source in self._sources.items()
            )
        if language is Language.KCONFIG or is_device_tree(path):
            return True
        if get_external_directory(path, self._arch):
            return not inputs.may_affect_build(path, self._arch, self._links, {})
        if _UNPROVABLE_PATH.match(path):
            return False
        return language is Language.MAKE or path.endswith((".c", ".h", ".S"))

    @cached_property
    def _links(self) -> dict[str, str]:
        get_symlinks = self._source_store.get_symlinks
        return get_symlinks(self._sources.base) | get_symlinks(self._sources.patched)

    def _is_any_built(self, paths: Collection[str], config: kconfig.Options) -> bool:
        read_file = partial(self._source_store.read_text, self._sources.base)
        return any(
            makefiles.is_built(path, self._arch, config, read_file)
            for path in paths
            if path.endswith((".c", ".S"))
        )

    def _find_including_files(self) -> set[str] | None:
        """The changed C files of common code, and all that include one. None if unknown."""
        code_paths: set[str] = set()
        for path in self._paths:
            if detect_language(path) is not Language.C or _UNPROVABLE_PATH.match(path):
                continue
            for graph, (_, source) in zip(self._graphs, self._sources.items(), strict=True):
                if not self._source_store.get_file(source, path):
                    continue
                source_paths = graph.list_including_sources(path)
                if source_paths is None or (path.endswith(".h") and not source_paths):
                    return None
                if any(map(self._may_be_borrowed, source_paths)):
                    return None
                code_paths.update(source_paths, *graph.iterate_levels(path, exhaustive=True))
        return code_paths

    def _may_be_borrowed(self, path: str) -> bool:
        if _KVM_PATH.match(path) or get_external_directory(path, self._arch):
            return False
        return bool(_UNPROVABLE_PATH.match(path))

    def _resolve_common_config(self) -> kconfig.Options | None:
        """None if Kconfig fails or warns, or if the sides differ or lack a required option."""
        context, config = self._context, get_default_config(objects_only=False)
        base = context.resolve_object_config(self._sources.base, config).result()
        required_options = self._configuration.kconfig_request.required_options
        if any(base.options.get(name) != "y" for name in required_options):
            return None
        if all(detect_language(path) is not Language.KCONFIG for path in self._paths):
            return base.options
        patched = context.resolve_object_config(self._sources.patched, config).result()
        if (
            not patched.text
            or kconfig.diff_configs(base.options, patched.options)
            or logs.parse_warnings(logs.strip_progress_lines(patched.log))
        ):
            return None
        embeds_config = base.options.get("IKCONFIG", "n") != "n"
        return None if embeds_config and base.text != patched.text else base.options

    def _is_any_read(self, paths: Collection[str], config: kconfig.Options) -> bool:
        if any(path.endswith(".h") for path in paths) and any(
            config.get(name, "n") != "n" for name in _HEADER_READING_OPTIONS
        ):
            return True
        if _is_any_named_by_config(paths, config):
            return True
        context, base = self._context, self._sources.base
        preparer = Preparer(context.host.builder, base, context.report_progress)
        try:
            kbuild_inputs = list_kbuild_inputs(preparer, self._configuration)
        except MakefileError:
            return True
        kernel_inputs = KernelInputs(self._source_store, base, self._arch, config, kbuild_inputs)
        return any(
            kernel_inputs.may_read(path)
            or (
                kernel_inputs.builds_device_trees
                and inputs.find_symlink_aliases([path], self._links)
            )
            for path in paths
        )


def _is_any_named_by_config(paths: Collection[str], config: kconfig.Options) -> bool:
    """Whether a string such as CONFIG_INITRAMFS_SOURCE names a path, or a directory above one."""
    words = {
        word.removeprefix("./").rstrip("/")
        for value in config.values()
        if value.startswith('"')
        for word in value.strip('"').split()
    }
    names = set(map(basename, words))
    return any(
        basename(path) in names or any(f"{dirname(path)}/".startswith(f"{x}/") for x in words)
        for path in paths
    )
