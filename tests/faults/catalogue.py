"""Faults to inject into a real kernel, as edits (see support/kernels.py)."""

from support.kernels import SCHED_CORE_PATH, insert_before, insert_in_switch, wrap_in_ifdef

_SYNC_CORE_CALL = "\t\tmembarrier_mm_sync_core_before_usermode(mm);\n"
_POST_LOCK_HOOK_CALL = "\tfinish_lock_switch(rq);\n\tfinish_arch_post_lock_switch();\n"
_SCHEDULE_TAIL_ANCHOR = "\tcalculate_sigpending();\n"


def _guard_until_tests_run(statement):
    """Return C that executes `statement` only in user processes whose parent is not init."""
    return (
        f"\tif (current->mm && task_pid_nr(current->real_parent) > 1) {{\n\t\t{statement}\n\t}}\n"
    )


def inject_build_error(option):
    return insert_in_switch(wrap_in_ifdef(option, "\tkxlab_no_such_variable++;\n"))


def inject_compiler_warning(option):
    return insert_in_switch(wrap_in_ifdef(option, "\t{ int kxlab_unused; }\n"))


def inject_panic(option):
    return insert_before(
        _SCHEDULE_TAIL_ANCHOR, wrap_in_ifdef(option, _guard_until_tests_run('panic("kxlab test");'))
    )


def inject_warn_on(option):
    return insert_before(
        _SCHEDULE_TAIL_ANCHOR, wrap_in_ifdef(option, _guard_until_tests_run("WARN_ON_ONCE(1);"))
    )


def inject_null_dereference(option):
    """The load also runs in every earlier process, where its pointer is valid."""
    code = (
        "\t{\n\t\tint *kxlab_pointer = &current->prio;\n\n"
        + _guard_until_tests_run("kxlab_pointer = NULL;")
        + "\t\tOPTIMIZER_HIDE_VAR(kxlab_pointer);\n\t\tREAD_ONCE(*kxlab_pointer);\n\t}\n"
    )
    return insert_before(_SCHEDULE_TAIL_ANCHOR, wrap_in_ifdef(option, code))


def inject_hang(option):
    infinite_loop = (
        "local_irq_disable();\n\t\twhile (system_state == SYSTEM_RUNNING)\n\t\t\tbarrier();"
    )
    return insert_before(
        _SCHEDULE_TAIL_ANCHOR, wrap_in_ifdef(option, _guard_until_tests_run(infinite_loop))
    )


def inject_size_growth(option):
    table = "static const char kxlab_table[20000] __used = { 1 };\n"
    return insert_before("#define CREATE_TRACE_POINTS\n", wrap_in_ifdef(option, table))


def emit_nops(count):
    return f'\tasm volatile(".rept {count}\\nnop\\n.endr");\n'


def inject_slowdown(option):
    return insert_in_switch(wrap_in_ifdef(option, emit_nops(100)))


def inject_preempt_imbalance(option):
    return insert_before(
        _SCHEDULE_TAIL_ANCHOR, wrap_in_ifdef(option, _guard_until_tests_run("preempt_disable();"))
    )


def inject_string_literal(length):
    """Return an edit that adds `length` bytes of data outside any symbol."""
    return insert_in_switch(f'\tasm volatile("" :: "X"("{"k" * (length - 1)}"));\n')


SLEEPING_LOCK = insert_in_switch(
    "\tif (system_state == SYSTEM_RUNNING) {\n\t\tstatic DEFINE_MUTEX(kxlab_mutex);\n\n"
    "\t\tmutex_lock(&kxlab_mutex);\n\t\tmutex_unlock(&kxlab_mutex);\n\t}\n"
)

SYNC_CORE_NOT_CALLED = SCHED_CORE_PATH, _SYNC_CORE_CALL, ""
HOOK_NOT_CALLED = SCHED_CORE_PATH, _POST_LOCK_HOOK_CALL, "\tfinish_lock_switch(rq);\n"
MEMBARRIER_IPI_SKIPPED = (
    "kernel/sched/membarrier.c",
    "on_each_cpu_mask(tmpmask, ipi_func, NULL, true);",
    "ipi_func(NULL);",
)

# Both hooks move out of line, under new names.
REFACTOR = (
    insert_before(
        "static inline void kmap_local_sched_out(void)\n",
        "static noinline void serialise_if_asked(struct mm_struct *mm)\n{\n"
        "\tmembarrier_mm_sync_core_before_usermode(mm);\n}\n\n"
        "static noinline void finish_arch_switch_work(void)\n{\n"
        "\tfinish_arch_post_lock_switch();\n}\n\n",
    ),
    (SCHED_CORE_PATH, _SYNC_CORE_CALL, "\t\tserialise_if_asked(mm);\n"),
    (
        SCHED_CORE_PATH,
        _POST_LOCK_HOOK_CALL,
        "\tfinish_lock_switch(rq);\n\tfinish_arch_switch_work();\n",
    ),
)

# These change headers, and so rebuild most of a kernel.

X86_SYNC_CORE = "arch/x86/include/asm/sync_core.h"
RISCV_SYNC_CORE = "arch/riscv/include/asm/sync_core.h"

X86_INSTRUCTION_REMOVED = X86_SYNC_CORE, "\tsync_core();\n", ""
RISCV_INSTRUCTION_REMOVED = RISCV_SYNC_CORE, '"fence.i"', '""'
RISCV_PREPARE_EMPTIED = RISCV_SYNC_CORE, "\tcpumask_setall(&mm->context.icache_stale_mask);\n", ""


def remove_hook_body(header):
    opening = "static inline void finish_arch_post_lock_switch(void)\n{\n"
    return header, opening, f"{opening}}}\n\nstatic inline void kxlab_unused_hook(void)\n{{\n"


S390_HOOK_EMPTIED = remove_hook_body("arch/s390/include/asm/mmu_context.h")
ARM_HOOK_EMPTIED = remove_hook_body("arch/arm/include/asm/mmu_context.h")

# An inline function in a header that modules include, which uses a built-in-only declaration.
HEADER_BREAKS_MODULES = insert_before(
    "#define enter_lazy_tlb enter_lazy_tlb\n",
    "static inline bool cpu_tlb_is_lazy(void)\n{\n"
    "\treturn this_cpu_read(cpu_tlbstate_shared.is_lazy);\n}\n\n",
    "arch/x86/include/asm/mmu_context.h",
)

# An exported function becomes inline, and calls one that is not exported.
INLINE_NEEDS_EXPORT = (
    (
        "include/linux/sched/stat.h",
        "extern bool single_task_running(void);\n",
        "static inline bool single_task_running(void)\n{\n\treturn nr_running() == 1;\n}\n",
    ),
    (
        SCHED_CORE_PATH,
        "bool single_task_running(void)\n{\n\treturn raw_rq()->nr_running == 1;\n}\n",
        "",
    ),
    (SCHED_CORE_PATH, "EXPORT_SYMBOL(single_task_running);\n", ""),
)
