"""Faults that show only when system calls run. Each is an edit, as in support/kernels.py."""

from support.kernels import insert_before

_EVENTFD_WRITE_END = "\tspin_unlock_irq(&ctx->wqh.lock);\n\n\treturn res;\n"

# By name: the edit, and a pattern for the message of its finding.
SANITIZER_FAULTS = {
    "use-after-free": (
        (
            "fs/timerfd.c",
            "\tkfree_rcu(ctx, rcu);\n\treturn 0;\n",
            "\tkfree(ctx);\n\treturn READ_ONCE(ctx->expired) < 0;\n",
        ),
        "use-after-free in timerfd_release",
    ),
    "held-lock": (
        (
            "fs/pipe.c",
            "\tcase F_GETPIPE_SZ:\n\t\tret = pipe->max_usage * PAGE_SIZE;\n\t\tbreak;\n",
            "\tcase F_GETPIPE_SZ:\n\t\treturn pipe->max_usage * PAGE_SIZE;\n",
        ),
        "lock held when returning to user space",
    ),
    "sleep-under-spinlock": (
        insert_before(_EVENTFD_WRITE_END, "\tkfree(kmalloc(8, GFP_KERNEL));\n", "fs/eventfd.c"),
        "sleeping function called from invalid context",
    ),
    "leak-on-error-path": (
        (
            "fs/pipe.c",
            "\t(void) account_pipe_buffers(user, pipe_bufs, 0);\n\tkfree(pipe);\n",
            "\t(void) account_pipe_buffers(user, pipe_bufs, 0);\n",
        ),
        "unreferenced object|leak",
    ),
    "unchecked-allocation": (
        ("mm/mincore.c", "\tif (!tmp)\n\t\treturn -EAGAIN;\n", ""),
        "NULL pointer|null-ptr-deref|general protection",
    ),
}

# It reads the first half of a 64-bit count, which is the low half only on little-endian machines.
BIG_ENDIAN_FAULT = (
    "fs/eventfd.c",
    "\t\tctx->count += ucnt;\n",
    "\t\tctx->count += ucnt >> 32 ? ucnt : *(u32 *)&ucnt;\n",
)

# Each read and write takes a few hundred instructions longer, and all later code moves.
PADDING_EDIT = insert_before(
    "\tif (unlikely((ssize_t) count < 0))\n",
    '\tfor (int i = 0; i < 100; i++)\n\t\tasm volatile("" : : "r"(i));\n',
    "fs/read_write.c",
)
