"""The verdict of `compile` on code that nothing compiled."""

import pytest

from kxlab.config.architecture import load_compile_only_arches
from support import mini
from support.driver_tree import SYNTAX_ERROR, WIDGET, append_text, list_findings

ARM64_BLOCK = "extern int common;\n#ifdef CONFIG_ARM64\nextern int only_arm64;\n#endif\n"


def list_missing_keys(result):
    return [missing.key for missing in list_findings(result, "missing_results")]


def test_block_for_another_architecture_is_unjudged_until_accepted(run_commits):
    changes = append_text(WIDGET, ARM64_BLOCK)
    result = run_commits(changes)
    assert (result.verdict, list_missing_keys(result)) == (
        "unjudged",
        [f"compile:unbuilt:{WIDGET}"],
    )
    assert "ARM64" in result.missing_results[0].message
    assert run_commits(changes, acceptances=(f"compile:unbuilt:{WIDGET}",)).verdict == "pass"
    assert run_commits(changes, arch=("riscv64", "arm64")).verdict == "pass"


@pytest.mark.parametrize(
    "directive",
    [
        "#if 0",
        "#ifdef CONFIG_UNDEFINED",
        "#ifdef DEBUG",
        "#if defined(DEBUG) || defined(VERBOSE_DEBUG)",
        "#ifndef DEBUG\nextern int quiet;\n#else",
        "#define TRACE_LEVEL 1\n#if TRACE_LEVEL > 1",
    ],
)
def test_dead_code_is_listed_and_passes(run_commits, directive):
    base = append_text(WIDGET, f"{directive}\nextern int old;\n#endif\n")
    result = run_commits(append_text(WIDGET, f"{directive}\n{SYNTAX_ERROR}#endif\n"), base=base)
    [coverage] = result.coverage
    assert (result.verdict, result.hunks_built, coverage.is_buildable) == ("pass", 0, False)
    assert coverage.reason.startswith("no config ")


def test_new_use_of_an_undefined_option_is_a_finding(run_commits):
    result = run_commits(append_text(WIDGET, "#ifdef CONFIG_SMPP\nextern int spare;\n#endif\n"))
    [finding] = list_findings(result)
    assert "CONFIG_SMPP" in finding.message


def test_missing_compiler_is_accepted_by_one_key(run_commits, monkeypatch, request):
    monkeypatch.setenv("KXLAB_POWERPC_CROSS_COMPILE", "absent-linux-")
    load_compile_only_arches.cache_clear()
    request.addfinalizer(load_compile_only_arches.cache_clear)
    base = {"kxlab.toml": '[[target]]\narch = "riscv64"\n'}
    changes = {f"arch/powerpc/{name}.c": "extern int spare;\n" for name in ("switch", "irq")}
    result = run_commits(changes, base=base, arch=())
    key = "compile:compiler@powerpc-gcc-objects"
    assert (result.verdict, list_missing_keys(result)) == ("unjudged", [key])
    assert run_commits(changes, base=base, arch=(), acceptances=(key,)).verdict == "pass"


def test_rust_is_accepted_by_one_key(run_commits):
    changes = {f"drivers/{name}.rs": "fn probe() {}\n" for name in ("first", "second")}
    result = run_commits(changes)
    assert (result.verdict, list_missing_keys(result)) == ("unjudged", ["compile:unbuilt:rust"])
    assert run_commits(changes, acceptances=("compile:unbuilt:rust",)).verdict == "pass"


def test_block_of_an_architectures_header_is_compiled_on_that_architecture(run_commits):
    header = "arch/arm64/include/asm/switch.h"
    changes = {header: f"{mini.get_files()[header]}#ifndef CONFIG_SMP\n{SYNTAX_ERROR}#endif\n"}
    result = run_commits(changes, arch=("riscv64", "arm64"))
    assert [target.arch for target in result.targets if target.findings] == ["arm64"]
