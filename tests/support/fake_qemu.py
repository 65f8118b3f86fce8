"""A bootable variant of the miniature tree, and the fake QEMU that boots it.

    tree = fake_qemu.create_repository(tmp_path / "linux")      # one target, x86_64-gcc-lean
    source = mini.CORE_SOURCE + fake_qemu.emit_panic("sync_core.rewrite")
    mini.edit_files(tree, {"kernel/core.c": source})
    run = fake_qemu.run_change(tmp_path, "--tree", tree, "--base", "HEAD")
    assert (run.status, run.finding_kinds) == (1, {"x86_64": {"boot"}})

For other commands, pass `env=fake_qemu.install_launchers(tmp_path)` to `mini.run_kxlab`. For
`mini.write_patch`, pass `before=fake_qemu.get_files()`. The five default architectures boot.

The fake disassembles the image that it is given. A function executes each of its instructions once
per call, and calls each function that it names. The entry points are:

    start_kernel        during the boot
    sys_sched_yield     for each operation of the four switch counts; it calls `schedule`
    return_from_idle, membarrier_ipi, flush_deferred        in the sync_core tests
    path_NAME           for each operation of that path; without the function, the path is skipped
    on_STEP             in that step, if defined: on_sync_core_rewrite, on_test_mine_c

A switch takes about 500 instructions, so `add_switch_instructions(7)` is within the default budget
and 50 are not. The `emit_*` functions return C for the file scope of any built-in source file. Each
takes the name of a step, such as "switch" or "test:mine.c", or BOOT for before init starts.
A `--test` program runs on the host if it is native or a script, and passes otherwise.
"""

import json
import shlex
import sys
from pathlib import Path

from kxlab.config.architecture import load_arches
from support import mini
from support.fake_qemu_program import BOOT

PROGRAM_PATH = Path(__file__).with_name("fake_qemu_program.py")
# The fake does not execute generated programs.
SKIP_SETTING = 'skip = ["syscalls", "sanitize"]\n'

ENTRY_SOURCE = """#include <linux/sched.h>
#include <asm/hooks.h>

void sys_sched_yield(void)
{
\tasm volatile(".rept 500\\n" NOP "\\n.endr");
\tschedule(0);
\tfinish_arch_post_lock_switch();
}

void return_from_idle(void)
{
\tsync_core();
}

void membarrier_ipi(void)
{
\tsync_core();
}

void flush_deferred(void)
{
\tsync_core();
}
"""

HOOKS_TEMPLATE = """#define NOP "{nop}"

static inline void sync_core(void)
{{
\tasm volatile("{sync_core}");
}}

static inline void finish_arch_post_lock_switch(void)
{{
\tasm volatile("{post_lock_switch}");
}}
"""

# By directory under arch/: the instructions that differ from `nop`.
HOOK_INSTRUCTIONS = {
    "x86": {"sync_core": "serialize"},
    "arm64": {"sync_core": "eret"},
    "riscv": {"sync_core": "fence.i"},
    "s390": {"nop": "nopr", "sync_core": "lpswe 0", "post_lock_switch": "lctlg %c7,%c7,0"},
}

EVENT_HEADER = """#define FAKE_STRING(token) #token
#define FAKE_EVENT_AT(line, prefix, suffix) \\
\tstatic const char event_##line[] __attribute__((used)) = \\
\t\tprefix __FILE__ ":" FAKE_STRING(line) suffix
#define FAKE_EXPAND(line, prefix, suffix) FAKE_EVENT_AT(line, prefix, suffix)
#define FAKE_EVENT(prefix, suffix) FAKE_EXPAND(__LINE__, prefix, suffix)
"""

SYNC_CORE_KCONFIG = "\nconfig ARCH_HAS_MEMBARRIER_SYNC_CORE\n\tdef_bool y\n"

HEADERS_RULE = "headers headers_install: ; @mkdir -p $(or $(INSTALL_HDR_PATH),usr)/include\n"


def get_files(*arches):
    """Return the overrides of `mini.get_files()` for booting. kxlab.toml selects `arches`."""
    tree = mini.get_files()
    # The image keeps its symbols, from which the fake finds the functions.
    rules = tree["scripts/Makefile.build"].replace("objcopy -S", "objcopy -g")
    arch_setting = f"arch = {json.dumps(arches or ['x86_64'])}\n"
    files = {
        "kxlab.toml": f"{SKIP_SETTING}allmodconfig = false\n{arch_setting}",
        "scripts/Makefile.build": rules + HEADERS_RULE,
        "Kconfig": tree["Kconfig"] + SYNC_CORE_KCONFIG,
        "Makefile": tree["Makefile"].replace(
            "-ffreestanding", "-include linux/event.h -ffreestanding"
        ),
        "include/linux/event.h": EVENT_HEADER,
    }
    for arch in load_arches().values():
        directory = f"arch/{arch.kernel.source}"
        instructions = dict.fromkeys(("nop", "sync_core", "post_lock_switch"), "nop")
        instructions |= HOOK_INSTRUCTIONS.get(arch.kernel.source, {})
        files[f"{directory}/include/asm/hooks.h"] = HOOKS_TEMPLATE.format(**instructions)
        files[f"{directory}/entry.c"] = ENTRY_SOURCE
        files[f"{directory}/Makefile"] = tree[f"{directory}/Makefile"] + "obj-y += entry.o\n"
    return files


def create_repository(directory, changes=None, arches=()):
    """Create a repository with the bootable tree and `changes` as one commit on main."""
    return mini.create_repository(directory, get_files(*arches) | (changes or {}))


def install_launchers(directory):
    """Write a fake QEMU per architecture below `directory`. Return the variables to set."""
    qemu_directory = directory / "fake-qemu"
    qemu_directory.mkdir(parents=True, exist_ok=True)
    for arch in load_arches().values():
        command = [sys.executable, "-IS", str(PROGRAM_PATH), f"{arch.kernel.cross_compile}objdump"]
        launcher = qemu_directory / Path(arch.qemu.program).name
        launcher.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        launcher.chmod(0o755)
    return {"KXLAB_QEMU_DIR": str(qemu_directory)}


def run_change(directory, *options, env=None, cwd=None):
    """Call `mini.run_change` with the fake QEMU."""
    return mini.run_change(
        directory, *options, env=install_launchers(directory) | (env or {}), cwd=cwd
    )


def add_switch_instructions(count, source=mini.CORE_SOURCE):
    """Return `source` of kernel/core.c with `count` more instructions in `schedule`."""
    anchor = "\tswitches += SLICE;\n"
    return source.replace(anchor, f'\tasm volatile(".rept {count}\\nnop\\n.endr");\n{anchor}')


def emit_panic(step=BOOT, message="test"):
    """The kernel panics. The step counts as crashed, and later steps run in a new boot."""
    return _emit_event("panic", step, message)


def emit_warning(step=BOOT, function="schedule"):
    """A WARN in `function`, at the file and line of the returned text."""
    return _emit_event("warn", step, function)


def emit_lockdep_report(step=BOOT, lock="&rq->lock"):
    return _emit_event("lockdep", step, lock)


def emit_soft_lockup(step=BOOT):
    """A hang that the kernel's watchdog reports at once."""
    return _emit_event("soft_lockup", step, "")


def emit_hang(step=BOOT):
    """A hang with no output. It lasts the idle timeout: 15 s, or KXLAB_TEST_PATIENCE for --test."""
    return _emit_event("hang", step, "")


def emit_failure(step, message="wrong result"):
    return _emit_event("fail", step, message)


def emit_skip(step, message="not supported"):
    return _emit_event("skip", step, message)


def emit_printk(step, text):
    """Any lines in the kernel log, such as a saved report."""
    return _emit_event("printk", step, text)


def _emit_event(kind, step, text):
    """Return one line of C that stores the event in the image's read-only data."""
    prefix, suffix = json.dumps(f"@fake|{kind}|{step}|"), json.dumps(f"|{text}")
    return f"FAKE_EVENT({prefix}, {suffix});\n"
