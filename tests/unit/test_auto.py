"""--profile auto: the solver, and the targets that it selects on the miniature kernel."""

import pytest

from kxlab.build.config_selection.solver import Solver
from kxlab.config.settings import Settings
from kxlab.pipeline import target_matrix
from kxlab.pipeline.request import Request
from kxlab.source.kbuild.kconfig import parse_entries
from kxlab.source.kbuild.kconfig_tree import KconfigTree
from support import mini

CORE_PATH = "kernel/core.c"
ARCHES = ("x86_64", "s390x", "arm")

KCONFIG = """
source "arch/$(SRCARCH)/Kconfig"
menu "Buses"
\tdepends on NET
config BUS
\tbool "A bus" if EXPERT
\thelp
\t  config NOT_AN_OPTION
if BUS
config CARD
\ttristate "A card, if you like"
\tdepends on (RARE || COMMON) && \\
\t\t!SMP
\tselect HIDDEN
endif
endmenu
config HIDDEN
\tbool
config DERIVED
\tdef_bool y
\tdepends on NET
config PROBED
\tdef_bool $(shell,touch /tmp/x)
choice
\tprompt "Tick"
config SLOW
\tbool "Slow"
config FAST
\tbool "Fast"
endchoice
"""
ARCH_KCONFIG = "".join(
    f'config {name}\n\tbool "{name}"\n' for name in ("NET", "EXPERT", "SMP", "COMMON")
)
CARD_OPTIONS = {"NET": "y", "BUS": "y", "COMMON": "y", "SMP": "n", "CARD": "y"}


@pytest.mark.parametrize(
    ("expression", "fixed_options", "expected_options"),
    [
        ("CARD", (), CARD_OPTIONS),
        ("HIDDEN", (), CARD_OPTIONS),
        ("CARD", ("SMP",), None),
        ("DERIVED", (), {"NET": "y"}),
        ("FAST", (), {"SLOW": "n", "FAST": "y"}),
        ("!SLOW", (), {"SLOW": "n", "FAST": "y"}),
        ("FAST", ("SLOW",), None),
        ("NET || SMP", (), {}),
        ("NET && !NET", (), None),
        ("NOT_AN_OPTION", (), None),
    ],
)
def test_solver_proposes_options(expression, fixed_options, expected_options):
    files = {"Kconfig": KCONFIG, "arch/x86/Kconfig": ARCH_KCONFIG}
    tree = KconfigTree(lambda path: parse_entries(path, files[path]), {"SRCARCH": "x86"})
    config = {"EXPERT": "y", "SMP": "y", "SLOW": "y"}
    condition = tree.parse_expression(expression).enabled
    assert Solver(tree).propose_options(condition, config, fixed_options) == expected_options


def test_arm_is_a_candidate_unless_architectures_are_named():
    def get_ids(**fields):
        return [spec.id for spec in target_matrix.plan_targets(Request(**fields), Settings())]

    assert "arm-gcc-size+auto" in get_ids(profile=("Auto+size",))
    assert get_ids(profile=("lean", "auto"), arch=("s390",)) == ["s390x-gcc-lean", "s390x-gcc-auto"]


def create_conditional(condition, name):
    return f"#{condition}\n{mini.define_array(name, 8)}#endif\n"


def run_auto(directory, changes, profile="auto", base_files=None):
    settings = mini.format_settings(*ARCHES, extra=f'profile = "{profile}"')
    tree = mini.create_repository(
        directory / "linux", {"kxlab.toml": settings, **(base_files or {})}
    )
    outcome = mini.run_change(directory, "--tree", mini.edit_files(tree, changes), "--base", "HEAD")
    return outcome, {target.id: target.selected_options for target in outcome.result.targets}


def test_options_include_their_dependencies_and_share_a_target(tmp_path):
    outcome, selected = run_auto(
        tmp_path,
        {
            "drivers/extra.c": mini.get_files()["drivers/extra.c"] + "int more;\n",
            CORE_PATH: mini.CORE_SOURCE + create_conditional("ifdef CONFIG_EXTRA_DEBUG", "a"),
        },
    )
    assert selected == {"x86_64-gcc-mini": ("CONFIG_EXTRA=y", "CONFIG_EXTRA_DEBUG=y")}
    assert (outcome.status, outcome.result.hunks_built, outcome.result.hunks_total) == (0, 2, 2)


def test_only_architectures_required_by_hunks_are_selected(tmp_path):
    path = "arch/arm/switch.c"
    _, selected = run_auto(
        tmp_path,
        {path: mini.get_files()[path] + "int a;\n", CORE_PATH: mini.CORE_SOURCE + "int b;\n"},
    )
    assert selected == {"arm-gcc-mini": ()}


def test_both_branches_of_a_conditional_are_built(tmp_path):
    code = "#ifdef CONFIG_EXTRA\n#error only here\n#else\nint a;\n#endif\n"
    outcome, selected = run_auto(tmp_path, {CORE_PATH: mini.CORE_SOURCE + code})
    assert selected == {"x86_64-gcc-mini": (), "x86_64-gcc-mini-2": ("CONFIG_EXTRA=y",)}
    assert [target.verdict for target in outcome.result.targets] == ["pass", "fail"]


def test_a_header_gets_the_options_of_a_file_that_includes_it(tmp_path):
    base_files = {"include/linux/extra.h": "#define N 1\n"}
    base_files["drivers/extra.c"] = "#include <linux/extra.h>\nint n = N;\n"
    outcome, selected = run_auto(
        tmp_path, {"include/linux/extra.h": "#define N 2\n"}, base_files=base_files
    )
    assert (selected, outcome.result.hunks_built) == ({"x86_64-gcc-mini": ("CONFIG_EXTRA=y",)}, 1)


def test_uncovered_hunks_are_reported_and_the_other_profile_is_preserved(tmp_path):
    speed_only_code = create_conditional("ifndef CONFIG_CC_OPTIMIZE_FOR_SIZE", "a")
    changes = {
        CORE_PATH: mini.CORE_SOURCE + speed_only_code,
        "arch/mips/a.c": "int a;\n",
        "arch/vax/a.c": "int a;\n",
        "kernel/main.c": "int b;\n" + mini.MAIN_SOURCE,
    }
    base_files = {"arch/mips/a.c": "", "arch/vax/a.c": ""}
    outcome, selected = run_auto(tmp_path, changes, "size+auto", base_files)
    assert selected == {"x86_64-gcc-mini": ()}
    assert outcome.result.uncovered_hunks == (
        "arch/mips/a.c:1: needs --arch mips",
        "arch/vax/a.c:1: needs vax, which kxlab does not know",
        "kernel/core.c:13: no config was found with !CONFIG_CC_OPTIMIZE_FOR_SIZE",
    )
    assert "no config was found" in outcome.stdout


def test_a_proposal_that_the_real_kconfig_rejects_is_not_built(tmp_path):
    # The miniature Kconfig parses the dependency as one option name, so ODD is never enabled.
    base_files = {"Kconfig": mini.KCONFIG + 'config ODD\n\tbool "Odd"\n\tdepends on SMP||EXTRA\n'}
    outcome, selected = run_auto(
        tmp_path,
        {CORE_PATH: mini.CORE_SOURCE + create_conditional("ifdef CONFIG_ODD", "a")},
        base_files=base_files,
    )
    assert (outcome.status, selected) == (3, {"x86_64-gcc-mini": ()})
    assert "CONFIG_ODD" in outcome.result.uncovered_hunks[0]


@pytest.mark.parametrize(("common_bytes", "expected_status"), [(8, 0), (4096, 1)])
def test_size_budget_applies_to_common_code_but_not_to_a_new_option(
    tmp_path, common_bytes, expected_status
):
    changes = {
        "Kconfig": mini.KCONFIG + '\nconfig NEW\n\tbool "New"\n',
        "drivers/Makefile": mini.get_files()["drivers/Makefile"] + "obj-$(CONFIG_NEW) += new.o\n",
        "drivers/new.c": mini.define_array("new", 8192),
        CORE_PATH: mini.CORE_SOURCE + mini.define_array("common", common_bytes),
    }
    outcome, selected = run_auto(tmp_path, changes)
    assert selected == {"x86_64-gcc-mini": (), "x86_64-gcc-mini-2": ("CONFIG_NEW=y",)}
    assert (outcome.status, outcome.result.hunks_built) == (expected_status, 4)
