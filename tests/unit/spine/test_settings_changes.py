"""Changes to kxlab.toml, and to documentation files that a build reads."""

import pytest

from kxlab.errors import InputError
from support import mini

VALID_SETTINGS = mini.format_settings("x86_64")
INVALID_SETTINGS = [
    "[budgets]\n",
    "arch = [\n",
    mini.format_settings("x86_65"),
    mini.format_settings("x86_64", extra='profile = "typo"'),
    mini.format_settings("x86_64", extra='fragments = "missing.config"'),
    f'rootfs = "typo"\n{VALID_SETTINGS}',
    f"{VALID_SETTINGS}[budget.arch.typo]\nbytes = 1\n",
]
FRAGMENT = "Documentation/board.txt"


def commit_fragment(tree, path=FRAGMENT):
    settings = mini.format_settings("x86_64", extra=f'fragments = "{path}"')
    return mini.commit_changes(tree, {"kxlab.toml": settings, FRAGMENT: "# A board.\n"})


@pytest.mark.parametrize("text", INVALID_SETTINGS)
def test_invalid_settings_are_rejected_and_their_fix_passes(tree, run_pipeline, text):
    with pytest.raises(InputError, match=r"leaves kxlab\.toml invalid"):
        run_pipeline(tree, {"kxlab.toml": text})
    mini.commit_changes(tree)
    result = run_pipeline(tree, {"kxlab.toml": VALID_SETTINGS})
    assert result.verdict == "pass"
    assert "kxlab.toml is invalid" in result.change.base


def test_a_fix_cannot_raise_its_own_budget(tree, run_pipeline):
    mini.commit_changes(tree, {"kxlab.toml": INVALID_SETTINGS[0]})
    changes = {
        "kxlab.toml": f"{VALID_SETTINGS}[budget]\nbytes = 100000\n",
        "kernel/core.c": mini.CORE_SOURCE + mini.define_array("large", 4096),
    }
    assert run_pipeline(tree, changes).verdict == "fail"


def test_deleting_a_named_fragment_is_rejected(tree, run_pipeline):
    commit_fragment(tree)
    with pytest.raises(InputError, match=r"board\.txt, which the tree lacks"):
        run_pipeline(tree, {FRAGMENT: None})


@pytest.mark.parametrize("path", [FRAGMENT, "board.config"])
def test_a_fragment_under_documentation_is_built(tree, run_pipeline, path):
    (tree / "board.config").symlink_to(FRAGMENT)
    commit_fragment(tree, path)
    result = run_pipeline(tree, {FRAGMENT: "CONFIG_EXTRA=y\n"})
    assert (result.verdict, result.hunks_built) == ("fail", 1)
    assert run_pipeline(tree, {FRAGMENT: "# Another comment.\n"}).verdict == "pass"


def test_a_step_that_changes_only_a_fragment_is_built(tree, run_pipeline):
    base = commit_fragment(tree)
    mini.commit_changes(tree, {FRAGMENT: "CONFIG_EXTRA=y\n"})
    mini.commit_changes(tree, {FRAGMENT: "# Reverted.\n"})
    assert run_pipeline(tree, base=base, each_patch=True).verdict == "fail"


def test_an_included_header_under_documentation_is_built(tree, run_pipeline):
    header, example = "Documentation/limits.h", "Documentation/example.c"
    core = f'#include "../{header}"\n{mini.CORE_SOURCE}'
    mini.commit_changes(tree, {"kernel/core.c": core, header: "\n", example: "\n"})
    assert run_pipeline(tree, {example: "#error unused\n"}).verdict == "pass"
    assert run_pipeline(tree, {header: "#error included\n"}).verdict == "fail"


@pytest.mark.parametrize("path", ["Documentation/Makefile", "Documentation/flags.inc"])
def test_an_included_makefile_under_documentation_is_built(tree, run_pipeline, path):
    makefile = f"{mini.KERNEL_MAKEFILE}include $(srctree)/{path}\n"
    mini.commit_changes(tree, {"kernel/Makefile": makefile, path: "UNUSED := 1\n"})
    assert run_pipeline(tree, {path: "$(error broken)\n"}).verdict == "fail"
    result = run_pipeline(tree, {path: "UNUSED := 2\n"})
    assert (result.verdict, result.hunks_built) == ("pass", 1)


def test_a_makefile_under_documentation_that_make_skips_is_not_built(tree, run_pipeline):
    path = "Documentation/flags.mk"
    makefile = f"{mini.KERNEL_MAKEFILE}ifdef CONFIG_ABSENT\ninclude $(srctree)/{path}\nendif\n"
    mini.commit_changes(tree, {"kernel/Makefile": makefile, path: "UNUSED := 1\n"})
    assert run_pipeline(tree, {path: "$(error broken)\n"}).verdict == "unjudged"


@pytest.mark.parametrize("path", ["Documentation/Kconfig", "Documentation/options.txt"])
def test_a_sourced_kconfig_file_under_documentation_is_built(tree, run_pipeline, path):
    entry = "config REQUIRED\n\tdef_bool y\n"
    core = f"#ifndef CONFIG_REQUIRED\n#error missing\n#endif\n{mini.CORE_SOURCE}"
    kconfig = f'{mini.KCONFIG}\nsource "{path}"\n'
    mini.commit_changes(tree, {"Kconfig": kconfig, "kernel/core.c": core, path: entry})
    assert run_pipeline(tree, {path: entry.replace("bool y", "bool n")}).verdict == "fail"
    assert run_pipeline(tree, {path: f'{entry}\tprompt "Required"\n'}).verdict == "pass"
