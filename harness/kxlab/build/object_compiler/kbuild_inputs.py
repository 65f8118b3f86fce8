"""Asks kbuild for all Makefiles and targets of a config, without `make prepare`."""

import re
from posixpath import normpath

from kxlab.build.kernel_build import BuildConfiguration
from kxlab.build.object_compiler.compiler import MakefileError
from kxlab.build.object_compiler.listing import get_source_stem
from kxlab.build.object_compiler.preparer import Preparer
from kxlab.model.base import Record

_CACHE_FORMAT_VERSION = 1
_TARGET_LISTS = "real-obj-y real-obj-m lib-y extra-y always-y targets"
# The root Makefile starts the descent at ".". Every sub-make inherits the rule.
_QUERY_RULE = (
    "%.kxlab-inputs: ; @"
    "$(info kxlab makefiles $(MAKEFILE_LIST))"
    f"$(info kxlab targets $(foreach list,{_TARGET_LISTS},$($(list))))"
    "$(foreach directory,$(if $(filter root,$*),.,$(subdir-ym)),"
    "$(MAKE) -f $(srctree)/scripts/Makefile.build obj=$(directory) "
    "need-builtin=1 need-modorder=1 directory.kxlab-inputs &&) :"
)


class KbuildInputs(Record, frozen=True):
    """Of the directories that kbuild descends into. Boot code and some vDSOs are not among them."""

    makefiles: frozenset[str]  # included ones too
    source_stems: frozenset[str]  # as `get_source_stem` returns them, for every target


def list_kbuild_inputs(preparer: Preparer, configuration: BuildConfiguration) -> KbuildInputs:
    """The inputs of `preparer.base`. Raises MakefileError if make fails."""

    def run_query() -> KbuildInputs:
        with preparer.open_configured_workspace(configuration) as workspace:
            if not workspace.run_make_in_output(f"--eval={_QUERY_RULE}", "root.kxlab-inputs"):
                raise MakefileError(workspace.log_text)
            log = workspace.log_text
        return KbuildInputs(
            frozenset(map(normpath, _parse_paths("makefiles", log))),
            frozenset(map(get_source_stem, _parse_paths("targets", log))),
        )

    key = "kbuild inputs", _CACHE_FORMAT_VERSION, configuration.key, preparer.base.id
    return preparer.builder.cache.get_or_compute("listings", key, KbuildInputs, run_query)


def _parse_paths(kind: str, log: str) -> list[str]:
    return " ".join(re.findall(rf"(?m)^kxlab {kind} (.*)", log)).split()
