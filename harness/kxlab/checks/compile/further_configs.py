"""Runs Kconfig and the compiler under the configs that an architecture gets after allmodconfig."""

from collections.abc import Iterable, Sequence
from posixpath import dirname

from msgspec.structs import replace

from kxlab.build.kconfig import KconfigRequest, Options
from kxlab.checks.compile import (
    link,
    targeted_configs,
)
from kxlab.checks.compile.config_build import ConfigBuild, compare_kconfig
from kxlab.checks.compile.fault import Fault, Severity
from kxlab.checks.compile.guard_options import list_guard_options
from kxlab.checks.compile.target_builds import TargetBuilds
from kxlab.checks.compile.targeted_configs import Goal, Purpose
from kxlab.context.object_configs import ObjectConfig, get_default_config
from kxlab.model.base import Sides
from kxlab.model.change import Hunk
from kxlab.source.kbuild.conditions import negate_condition, require_all

# Minimal configs for each architecture: those that look for faults in code that is compiled
# already, and all of them.
_MAX_OPTIONAL_CONFIGS, _MAX_CONFIGS = 6, 24
_MAX_LINK_CONFIGS = 4


class FurtherConfigs:
    def __init__(self, target: TargetBuilds) -> None:
        self._target, self._context, self._job = target, target.context, target.context.job
        self._selection = target.context.get_object_selection()

    def check_selects(self) -> None:
        """Let Kconfig confirm each select that may have unmet dependencies."""
        queries = self._selection.get_queries()
        conditions = queries.list_unmet_select_conditions(self._selection.list_changed_options())
        for condition in conditions[:_MAX_CONFIGS]:
            owner = self._selection.find_condition_owner(condition)
            if owner == self._job.arch and (options := queries.propose_minimal_config(condition)):
                self._compare_kconfig(ObjectConfig.create_minimal(options))

    def check_defconfigs(self, hunks: Sequence[Hunk]) -> None:
        directory = f"arch/{self._job.arch.kernel.source}/configs"
        for path in dict.fromkeys(hunk.path for hunk in hunks if dirname(hunk.path) == directory):
            name = path.removeprefix(f"{directory}/")
            if name.endswith("defconfig") and all(
                self._context.host.source_store.get_file(source, path)
                for _, source in self._job.sources.items()
            ):
                self._compare_kconfig(ObjectConfig(name, name, KconfigRequest(name)))

    def _compare_kconfig(self, config: ObjectConfig) -> None:
        resolved = Sides(
            *(
                self._context.resolve_object_config(source, config).result()
                for _, source in self._job.sources.items()
            )
        )
        self._target.report_faults(config, compare_kconfig(resolved))

    def compile_goals(self, goals: list[Goal]) -> None:
        """Goals for blocks that are not compiled yet have priority, and get a second attempt."""
        queries = self._selection.get_queries()
        for purpose in Purpose:
            pending = [goal for goal in goals if goal.purpose is purpose and not self._is_met(goal)]
            groups = list(targeted_configs.pack_goals(self._selection, pending))
            # The list grows while it is read.
            for group in groups:
                required_goals = list(filter(self._is_required, group))
                if len(self._target.builds) > (
                    _MAX_CONFIGS if required_goals else _MAX_OPTIONAL_CONFIGS
                ):
                    continue
                options = queries.propose_minimal_config(targeted_configs.combine_goals(group))
                self._compile_config(options, group)
                if len(group) > 1:
                    groups += ([goal] for goal in required_goals if self._is_required(goal))

    def _is_required(self, goal: Goal) -> bool:
        return goal.block is not None and not self._target.is_compiled(goal.block)

    def _is_met(self, goal: Goal) -> bool:
        return not self._is_required(goal) and any(
            build.config.request
            and goal.path in build.objects.patched
            and goal.condition.is_satisfied(build.get_compiler("patched").config)
            for build in self._target.builds.values()
        )

    def _compile_config(self, options: Options | None, goals: Iterable[Goal]) -> None:
        """Compile those of `goals` that the tree's Kconfig confirms for `options`."""
        if options is None:
            return
        config = ObjectConfig.create_minimal(options)
        resolved = self._context.resolve_object_config(self._job.sources.patched, config).result()
        goals = [goal for goal in goals if goal.condition.is_satisfied(resolved.options)]
        if goals:
            self._context.report_progress("compiling under minimal configs")
            build = self._target.get_build(config)
            sparse_paths = [goal.path for goal in goals if self._is_required(goal)]
            build.compile_files(
                dict.fromkeys(goal.path for goal in goals),
                self._target.select_for_sparse(sparse_paths),
            )
            faults = [self._add_guard_options(fault, build) for fault in build.find_faults()]
            self._target.report_faults(config, faults)

    def _add_guard_options(self, fault: Fault, build: ConfigBuild) -> Fault:
        reference = self._target.get_build(get_default_config(objects_only=True))
        objects = reference.objects.patched.get(fault.path, ())
        options = list_guard_options(
            fault,
            self._job.hunks,
            {path for compiled in objects for path in compiled.record.source_files},
            build.get_compiler("patched"),
            reference.get_compiler("patched"),
        )
        if not options or fault.severity is Severity.FIX:
            return fault
        return replace(
            fault, lines=(*fault.lines, f"related options that are off: {', '.join(options)}")
        )

    def check_providers(self, build: ConfigBuild) -> None:
        """Compile the callers of new symbols with each provider off, and with it as a module."""
        selection, queries = self._selection, self._selection.get_queries()
        build_limit = len(self._target.builds) + _MAX_LINK_CONFIGS
        for path, provider in link.list_provider_conditions(build.create_link_inputs()):
            if not selection.is_owned(path):
                continue
            caller = selection.get_file_condition(path, selection.arch)
            without_provider = Goal(
                path, require_all(caller, negate_condition(provider)), Purpose.RELATED
            )
            if len(self._target.builds) < build_limit and not self._is_met(without_provider):
                options = queries.propose_minimal_config(without_provider.condition)
                self._compile_config(options, [without_provider])
            if len(self._target.builds) < build_limit:
                options = queries.propose_modular_config(caller, provider)
                self._compile_config(options, [Goal(path, caller, Purpose.RELATED)])
