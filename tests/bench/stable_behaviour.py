"""Runs `syscalls`, `sanitize` and `tests` on real changes between two stable releases.

usage: stable_behaviour.py OLD_FILES OUTPUT_DIRECTORY

OLD_FILES is as for stable_update.py. Each of PATHS is one patch. They share one base, in which all
of them are reverted, so that it is built once.
"""

import sys
from pathlib import Path

from stable_update import kernels, write_patches

# The wide kernel builds these, and their changes from Linux 6.12.122 to 6.12.124 need no other.
PATHS = (
    *("fs/dcache.c", "fs/fhandle.c", "fs/namei.c", "fs/pnode.c", "ipc/msg.c", "lib/xarray.c"),
    *("mm/filemap.c", "mm/mmap.c", "drivers/char/mem.c", "drivers/tty/tty_io.c"),
    *("net/core/sock.c", "net/core/stream.c", "net/netlink/af_netlink.c", "net/unix/garbage.c"),
    *("net/ipv4/fib_trie.c", "net/ipv4/ip_output.c", "net/ipv4/udp.c"),
    *("net/ipv6/addrconf.c", "net/ipv6/raw.c", "net/ipv6/udp.c"),
)


def main(old_directory, output_directory):
    old_directory, output_directory = Path(old_directory), Path(output_directory).absolute()
    base_options = write_patches(output_directory, old_directory, PATHS)[:2]
    for index, path in enumerate(PATHS):
        directory = output_directory / str(index)
        if (directory / "out/result.json").exists():
            continue
        options = [*base_options, *write_patches(directory, old_directory, [path])[2:]]
        options += ["--check", "syscalls,sanitize,tests", "--arch", "x86_64"]
        run = kernels.run_with_edits(directory, options=options)
        statuses = {
            str(x.checks["tests"].status) for x in run.result.targets if "tests" in x.checks
        }
        print(
            f"RESULT {path}: exit {run.status}; tests {statuses}; {run.result.summary}", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
