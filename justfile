set positional-arguments

root := quote(justfile_directory())
just := just_executable()

# The tests start kxlab a thousand times, and without cached bytecode each start compiles it.
pytest := "env -u PYTHONDONTWRITEBYTECODE .venv/bin/pytest"

# A study measures kernels of some architectures, and so leaves the others' hunks uncompiled.
study := "ci/just test-all-arches --check boot,size,bench"

# As in ci/common.sh: the directory in which set-up installs the programs that the host lacks.
export PATH := env("PATH") + ":" + cache_directory() / "kxlab/tools/bin"

[private]
@default:
    {{ quote(just) }} --justfile {{ quote(justfile()) }} --list --unsorted

# Build, boot, test, benchmark and size a patch on every architecture; takes `kxlab run`'s options
[no-cd, no-exit-message]
@test-all-arches *ARGS:
    {{ root }}/ci/setup test-all-arches "$@" && exec {{ root }}/.venv/bin/kxlab run --example-if-idle "$@"

# Run this checkout's kxlab
[no-cd, no-exit-message]
@kxlab *ARGS:
    {{ root }}/ci/setup kxlab "$@" && exec {{ root }}/.venv/bin/kxlab "$@"

# Run Dask's command, for a cluster's scheduler or worker
[no-cd, no-exit-message]
@dask *ARGS:
    {{ root }}/ci/setup dask && exec {{ root }}/.venv/bin/dask "$@"

# Run pytest with kxlab's plugin, on your own tests
[no-cd, no-exit-message]
@pytest *ARGS:
    {{ root }}/ci/setup pytest && exec {{ root }}/.venv/bin/pytest "$@"

# Install what the architectures named need, or the default five
[no-exit-message]
@setup *ARCH:
    ci/setup setup "$@"

# Run the static checks
@lint:
    ci/setup lint && ci/lint

# Run the static checks, the unit tests and the tests that boot kernels; takes pytest's options
@test *ARGS:
    ci/setup test && ci/lint && exec {{ pytest }} -n auto --maxprocesses 4 --dist loadfile tests/unit tests/boot "$@"

# Run the long tests; takes pytest's options
@test-long *ARGS:
    ci/setup test-long && exec {{ pytest }} tests/long "$@"

# Study inlining the end of a context switch; each study takes `kxlab run`'s options
@study-switch-tail *ARGS:
    {{ study }} --patch examples/inline-switch-tail --bench switch,switch-tail --arch x86_64 --cc gcc,clang --profile lean,size "$@"

# Study inlining spin_unlock on x86
@study-spin-unlock *ARGS:
    {{ study }} --patch examples/inline-spin-unlock --bench nginx,rocksdb --arch x86_64 --config rootfs/userland.config --accept-growth 'the subject of the study' "$@"

# Study jump-label updates with and without batching
@study-jump-labels *ARGS:
    {{ study }} --prereq examples/batch-jump-labels/base --patch examples/batch-jump-labels --bench static-key --arch x86_64 "$@"

# Study inlining syscall_exit_work, with audit off and on
@study-syscall-exit *ARGS:
    {{ study }} --patch examples/inline-syscall-exit --bench syscall --arch x86_64,riscv64 "$@"

# Time kxlab beside virtme-ng, tuxmake and make, in a directory that keeps the times; takes group names
[no-cd]
@bench-peers DIRECTORY *GROUP:
    {{ root }}/ci/setup bench-peers && exec {{ root }}/.venv/bin/python {{ root }}/tests/bench/peers.py "$@"

# Time the commands that build nothing, in such a directory; takes the names of inputs
[no-cd]
@bench-commands DIRECTORY *INPUT:
    {{ root }}/ci/setup bench-peers && exec {{ root }}/.venv/bin/python {{ root }}/tests/bench/commands.py "$@"

# Write the lock files again from pyproject.toml; takes `uv pip compile`'s options
@lock *ARGS:
    ci/lock "$@"

# Count the one-line mutations of system call code that kxlab fails; takes --seed and --count
[no-cd]
@bench-mutants *ARGS:
    {{ root }}/ci/setup test-long && exec {{ root }}/.venv/bin/python {{ root }}/tests/bench/mutants.py "$@"
