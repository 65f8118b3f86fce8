"""The pipeline from sources to a verdict, on targets that are built and sized."""

import subprocess
from pathlib import Path

import pytest

from kxlab.build import extra_warning_build
from kxlab.config.architecture import load_arches
from support import mini

GROWTH = {"kernel/core.c": mini.CORE_SOURCE + mini.define_array("more", 4096)}
NEUTRAL = {"kernel/core.c": mini.CORE_SOURCE.replace("+= SLICE", "+= SLICE + 1")}
SCHED = "include/linux/sched.h"
ACME = "arch/x86/configs/acme_defconfig"


def list_findings(result):
    return [
        (finding.kind, finding.message) for target in result.targets for finding in target.findings
    ]


def get_verdicts(result):
    return {target.arch: target.verdict for target in result.targets}


def define_unused_variables(*names):
    return "".join(f"static int {name};\n" for name in names)


def test_growth_fails_on_every_architecture(tree, run_pipeline):
    mini.commit_changes(tree, {"kxlab.toml": mini.format_settings(*load_arches())})
    result = run_pipeline(tree, GROWTH)
    assert get_verdicts(result) == dict.fromkeys(load_arches(), "fail")
    assert {target.size.bytes.patched - target.size.bytes.base for target in result.targets} == {
        4096
    }


def test_base_against_itself_builds_base_and_passes(tree, run_pipeline):
    result = run_pipeline(tree, head="HEAD")
    assert (result.verdict, result.targets[0].build.base.outcome) == ("pass", "pass")


def test_a_target_that_reads_no_changed_file_is_unaffected_and_not_rebuilt(tree, run_pipeline):
    mini.commit_changes(tree, {"kxlab.toml": mini.format_settings("x86_64", "arm64")})
    result = run_pipeline(tree, {"arch/arm64/switch.c": "broken"})
    assert get_verdicts(result) == {"x86_64": "unaffected", "arm64": "fail"}
    assert result.targets[0].build.patched is None


def test_code_that_no_target_builds_is_unjudged(tree, run_pipeline):
    result = run_pipeline(tree, {"drivers/extra.c": "broken"})
    assert (result.verdict, result.coverage[0].reason) == ("unjudged", "needs CONFIG_EXTRA")


def test_documentation_passes_with_no_build(tree, run_pipeline, tmp_path):
    assert run_pipeline(tree, {"Documentation/sched.rst": "New.\n"}).verdict == "pass"
    assert not (tmp_path / "cache/v1/builds").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernel/core.c": mini.CORE_SOURCE + "int x = ;\n"}, "kernel/core.c:12:9: error: "),
        ({"arch/x86/switch.c": "\n"}, "undefined reference to `arch_switch'"),
        ({"kernel/Makefile": "obj-y main.o\n"}, "missing separator"),
        ({"kernel/core.c": '#error "No space left on device"\n'}, "No space left"),
    ],
)
def test_a_build_error_is_attributed_to_the_patch(tree, run_pipeline, changes, message):
    (kind, actual_message), *_ = list_findings(run_pipeline(tree, changes))
    assert kind == "build"
    assert message in actual_message


def test_a_base_build_failure_is_not_attributed_to_the_patch(tree, run_pipeline):
    mini.commit_changes(tree, {"kernel/core.c": "broken\n"})
    result = run_pipeline(tree, {"kernel/core.c": "int added;\nbroken\n"})
    assert (result.verdict, list_findings(result)) == ("unjudged", [])


def test_only_new_warnings_are_findings(tree, run_pipeline):
    old = {
        "kernel/core.c": mini.CORE_SOURCE + define_unused_variables("old"),
        "kernel/main.c": mini.MAIN_SOURCE + define_unused_variables("far"),
    }
    mini.commit_changes(tree, old)
    shifted_result = run_pipeline(
        tree, {"kernel/core.c": f"\n\n{mini.CORE_SOURCE}{define_unused_variables('old')}"}
    )
    assert (shifted_result.verdict, len(shifted_result.targets[0].known)) == ("pass", 2)

    replaced_variable = {"kernel/core.c": mini.CORE_SOURCE + define_unused_variables("new")}
    [(kind, message)] = list_findings(run_pipeline(tree, replaced_variable))
    assert (kind, "'new' defined but not used" in message) == ("warning", True)
    # The next build is incremental, and does not recompile core.c.
    switch = (tree / "arch/x86/switch.c").read_text()
    assert list_findings(run_pipeline(tree, {"arch/x86/switch.c": f"\n{switch}"})) == [
        (kind, message)
    ]


def test_a_second_instance_of_an_existing_warning_is_new(tree, run_pipeline):
    def define_idle_functions(*names):
        functions = "".join(f"void {name}(void) {{ int idle; }}\n" for name in names)
        return {"kernel/core.c": mini.CORE_SOURCE + functions}

    mini.commit_changes(tree, define_idle_functions("one"))
    [(_, message)] = list_findings(run_pipeline(tree, define_idle_functions("one", "two")))
    assert message.startswith("kernel/core.c:13:")


def test_a_makefiles_old_warning_that_moved_is_not_new(tree, run_pipeline):
    duplicate_rules = mini.KERNEL_MAKEFILE + "ifdef CONFIG_SMP\nspare: ; @:\nspare: ; @:\nendif\n"
    mini.commit_changes(tree, {"kernel/Makefile": duplicate_rules})
    result = run_pipeline(tree, NEUTRAL | {"kernel/Makefile": f"\n\n\n{duplicate_rules}"})
    assert (result.verdict, len(result.targets[0].known)) == ("pass", 2)


def test_touched_files_are_also_compiled_with_w1(tree, run_pipeline):
    old = mini.CORE_SOURCE + "void one(int old) {}\n"
    mini.commit_changes(tree, {"kernel/core.c": old})
    [(_, message)] = list_findings(
        run_pipeline(tree, {"kernel/core.c": old + "void two(int new) {}\n"})
    )
    assert message.endswith("unused parameter 'new' [-Wunused-parameter] (W=1)")


def test_a_revision_recompiles_only_changed_objects_with_w1(tree, run_pipeline, monkeypatch):
    compiled_objects, compile_objects = [], extra_warning_build._compile_objects
    monkeypatch.setattr(
        extra_warning_build,
        "_compile_objects",
        lambda *arguments: compiled_objects.append(arguments[-1]) or compile_objects(*arguments),
    )
    header = (tree / SCHED).read_text()
    warning_source = mini.MAIN_SOURCE + "void two(SPARE int new) {}\n"
    series = NEUTRAL | {SCHED: header + "#define SPARE\n", "kernel/main.c": warning_source}
    [first] = list_findings(run_pipeline(tree, series))
    compiled_objects.clear()
    assert list_findings(
        run_pipeline(tree, {"kernel/core.c": mini.CORE_SOURCE + "int more;\n"})
    ) == [first]
    assert compiled_objects == [["kernel/core.o"]]
    assert not list_findings(
        run_pipeline(tree, {SCHED: header + "#define SPARE __attribute__((unused))\n"})
    )


def test_w1_is_rerun_for_a_c_file_that_the_series_newly_includes(tree, run_pipeline):
    part, include = (
        "#ifdef IN_CORE\nint part(int new) { return new; }\n#endif\n",
        '#include "part.c"\n',
    )
    mini.commit_changes(tree, {"kernel/part.c": part, "kernel/main.c": mini.MAIN_SOURCE + include})
    assert not list_findings(
        run_pipeline(tree, {"kernel/core.c": f"{mini.CORE_SOURCE}#define IN_CORE\n{include}"})
    )
    [(_, message)] = list_findings(
        run_pipeline(tree, {"kernel/part.c": part.replace("return new", "return 0")})
    )
    assert message.endswith("unused parameter 'new' [-Wunused-parameter] (W=1)")


def test_a_revision_still_has_its_headers_checked(tree, run_pipeline):
    broken_header = (tree / SCHED).read_text() + "#ifdef MODULE\nint x = ;\n#endif\n"
    # A quick run leaves a complete build as the incremental base of the next revision.
    for changes, quick in (({SCHED: broken_header}, True), (NEUTRAL, False)):
        (_, message), *_ = list_findings(run_pipeline(tree, changes, quick=quick))
        assert "<linux/sched.h> no longer compiles in module code" in message


def test_every_error_of_every_header_is_a_finding(tree, run_pipeline):
    other_header = "include/linux/other.h"
    mini.commit_changes(tree, {other_header: "#include <linux/sched.h>\n"})
    errors = "".join(f"#error number {number}\n" for number in range(5))
    changes = {
        SCHED: (tree / SCHED).read_text() + f"#ifdef MODULE\n{errors}#endif\n",
        other_header: "#include <linux/sched.h>\n#ifdef MODULE\n#error number 5\n#endif\n",
    }
    messages = [message for _, message in list_findings(run_pipeline(tree, changes))]
    probe_messages = [message for message in messages if "in module code" in message]
    assert sorted(message[-1] for message in probe_messages) == list("012345")


def test_options_that_kconfig_drops_are_named(tree, run_pipeline):
    mini.edit_files(tree, {"requested.config": "CONFIG_EXTRA_DEBUG=y\n"})
    mini.commit_changes(
        tree, {"kxlab.toml": mini.format_settings("x86_64", extra='fragments = "requested.config"')}
    )
    both_sides_result = run_pipeline(tree, NEUTRAL)
    assert (both_sides_result.verdict, both_sides_result.targets[0].build.base.dropped) == (
        "pass",
        ("CONFIG_EXTRA_DEBUG=y",),
    )
    options = (tree / "init/Kconfig").read_text().replace("config SMP\n", "config GONE\n")
    one_side_result = run_pipeline(tree, {"init/Kconfig": options})
    assert one_side_result.verdict == "unjudged"
    assert one_side_result.targets[0].missing_result_messages == (
        "only the patched side dropped CONFIG_SMP=y",
    )


@pytest.fixture
def vendor_tree(tree):
    keys = 'defconfig = "acme_defconfig"\nfragments = ["Documentation/board.config"]'
    mini.commit_changes(
        tree,
        {
            "kxlab.toml": mini.format_settings("x86_64", extra=keys),
            "Documentation/board.config": "",
        },
    )
    return tree


@pytest.mark.parametrize(
    "changes",
    [
        {ACME: "CONFIG_SMP=y\nCONFIG_EXTRA=y\n"},
        {"Documentation/board.config": "CONFIG_EXTRA=y\n"},
        {"Documentation/board.config": "\ufeffCONFIG_EXTRA=y\r\n"},
        {"Kconfig": mini.KCONFIG.replace("\thelp", "\tdefault y\n\thelp")},
    ],
)
def test_a_vendors_config_is_resolved_on_each_side(vendor_tree, run_pipeline, changes):
    [target] = run_pipeline(vendor_tree, changes).targets
    assert (target.verdict, list(target.config_changes)) == ("fail", ["CONFIG_EXTRA"])
    assert target.size.bytes.patched - target.size.bytes.base == 2048
    assert target.build.patched.added == ()


def test_a_symlinked_fragment_is_resolved(vendor_tree, run_pipeline):
    mini.edit_files(
        vendor_tree, {"Documentation/board.config": None, "kernel/configs/real.config": "\n"}
    )
    (vendor_tree / "Documentation/board.config").symlink_to("../kernel/configs/real.config")
    mini.commit_changes(vendor_tree)
    assert (
        run_pipeline(vendor_tree, {"kernel/configs/real.config": "CONFIG_EXTRA=y\n"}).verdict
        == "fail"
    )


def test_a_deleted_defconfig_is_a_build_error(vendor_tree, run_pipeline):
    [(kind, message)] = list_findings(run_pipeline(vendor_tree, {ACME: None}))
    assert (kind, "acme_defconfig" in message) == ("build", True)


def test_modules_are_measured_separately(vendor_tree, run_pipeline):
    mini.commit_changes(vendor_tree, {ACME: "CONFIG_MODULES=y\nCONFIG_EXTRA=m\n"})
    [target] = run_pipeline(
        vendor_tree, {"drivers/extra.c": mini.define_array("extra", 5000)}
    ).targets
    assert target.size.bytes.base == target.size.bytes.patched
    assert [(module.name, module.growth) for module in target.size.modules] == [
        ("drivers/extra.ko", 2952)
    ]


def test_a_cached_target_is_reevaluated_and_its_replay_reproduces_the_kernel(
    tree, run_pipeline, tmp_path
):
    first = run_pipeline(tree, GROWTH)
    second_result = run_pipeline(tree, accept_growth="intended", out=str(tmp_path / "other out"))
    assert (first.verdict, second_result.verdict) == ("fail", "pass")
    assert len(list((tmp_path / "cache/v1/results").iterdir())) == len(second_result.checks)
    build = second_result.targets[0].build.patched
    assert "other out" in build.log.replay
    script = f'export TMPDIR=$PWD; {build.log.replay} && cp "$O/vmlinux" replayed'
    subprocess.run(["sh", "-c", script], check=True)
    assert Path("replayed").read_bytes() == Path(build.output_directory, "vmlinux").read_bytes()
