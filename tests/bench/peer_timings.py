"""Times the other tools. Each measure_* generator yields (name, seconds)."""

import os
import statistics

from bench_tree import LEAN_CHECKS, insert_instruction

JOBS_OPTION = f"-j{os.process_cpu_count()}"


# Emulated, as kxlab's boots are, whether or not this host has a KVM that works.
VNG_RUN = ("vng", "--run", ".", "--disable-kvm", "--exec", "uname -r")


def measure_vng_cold(workspace):
    yield "vng.build", workspace.time_command("vng", "--build", cwd=workspace.clone_tree("vng"))


def measure_vng_warm(workspace):
    """Reuses the tree that `measure_vng_cold` built."""
    tree = workspace.directory / "vng"
    yield (
        "vng.exec",
        statistics.median(workspace.time_command(*VNG_RUN, cwd=tree) for _ in range(3)),
    )
    insert_instruction(tree)
    yield (
        "vng.edit",
        workspace.time_command("vng", "--build", cwd=tree)
        + workspace.time_command(*VNG_RUN, cwd=tree),
    )
    workspace.run_git(tree, "checkout", "-q", ".")


def measure_vng_series(workspace):
    workspace.apply_series(tree := workspace.directory / "vng")
    yield "vng.series", workspace.time_command("vng", "--build", cwd=tree)


def generate_lean_config(workspace):
    """Return the path of kxlab's lean config for x86_64."""
    tree, output_directory = workspace.reset_tree(), workspace.directory / "config"
    insert_instruction(tree)
    options = "--base", "base", "--arch", "x86_64", "--out", output_directory, *LEAN_CHECKS
    workspace.time_command("kxlab", "run", *options, cwd=tree)
    return output_directory / "x86_64-gcc-lean" / "base.config"


def measure_tuxmake(workspace):
    config, tree = generate_lean_config(workspace), workspace.reset_tree()
    options = ("--runtime", "null", "--target-arch", "x86_64", "--kconfig", config)
    # Without compression and packing of debug files, which kxlab does not do either.
    command = ("tuxmake", *options, "--output-dir", workspace.directory / "tuxmake", "kernel")
    base_seconds = workspace.time_command(*command, cwd=tree)
    workspace.apply_series(tree)
    yield "tuxmake.cold", base_seconds + workspace.time_command(*command, cwd=tree)


def prepare_make_build(workspace):
    """Build base with make. Return the tree and a function that times another make run."""
    config, tree, output_directory = (
        generate_lean_config(workspace),
        workspace.reset_tree(),
        workspace.directory / "make",
    )
    env = {**os.environ, "CCACHE_DIR": str(output_directory / "ccache"), "CCACHE_DEPEND": "1"}

    def run_make(make_target="bzImage"):
        return workspace.time_command(
            "make",
            f"O={output_directory}",
            "CC=ccache gcc",
            JOBS_OPTION,
            make_target,
            cwd=tree,
            env=env,
        )

    output_directory.mkdir(exist_ok=True)
    (output_directory / ".config").write_bytes(config.read_bytes())
    run_make("olddefconfig")
    run_make()
    return tree, run_make


def measure_make(workspace):
    workspace.time_command("rm", "-rf", workspace.directory / "make")
    tree, run_make = prepare_make_build(workspace)
    workspace.apply_series(tree)
    yield "make.series", run_make()
