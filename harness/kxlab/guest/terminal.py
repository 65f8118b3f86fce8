"""Attaches the user's terminal to a guest's shell, or to gdb on the guest."""

import os
import re
import shlex
import shutil
import signal
import tempfile
import termios
import time
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from kxlab import process
from kxlab.build.kernel_build import KernelBuild
from kxlab.build.sandbox import SOURCE_MOUNT_POINT
from kxlab.errors import HostError
from kxlab.guest import programs
from kxlab.guest.guest_connection import GuestConnectionError
from kxlab.guest.plan import BootPlan
from kxlab.guest.session import GuestRunner
from kxlab.rootfs import RootFilesystem

_STDIN_FD, _STDOUT_FD = 0, 1
_QUIT_KEY = b"\x1d"  # Ctrl-]
_READY_MARKER = b"kxlab: the shell is ready"
_EXIT_MARKER = re.compile(rb"kxlab: the shell ended with status (\d+)\.\r*\n")
_PANIC_MARKER = re.compile(rb"\] ---\[ end Kernel panic.*\n")


def run_shell(
    kernel: KernelBuild, plan: BootPlan, rootfs: RootFilesystem, guest_runner: GuestRunner
) -> int:
    """Boot `kernel` into an interactive shell, and return the shell's exit status."""
    size, arch = shutil.get_terminal_size(), kernel.configuration.arch
    variables = {
        "CONSOLE": arch.qemu.console,
        "TERM": os.environ.get("TERM", "vt100"),
        "ROWS": str(size.lines),
        "COLUMNS": str(size.columns),
        "PS1": f"{arch.name} # ",
    }
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    files = frozendict(shell=programs.read_script("shell"), terminal=exports.encode())
    plan = replace(plan, files=files)
    command = guest_runner.create_machine(kernel, plan, rootfs).build_command("/kxlab/shell")
    with process.spawn_process(command, stdin=process.PIPE) as child, _enter_raw_mode(_STDIN_FD):
        return _relay_console(child)


@contextmanager
def _enter_raw_mode(terminal_fd: int) -> Iterator[None]:
    saved_attributes = termios.tcgetattr(terminal_fd)
    tty.setraw(terminal_fd)
    try:
        yield
    finally:
        termios.tcsetattr(terminal_fd, termios.TCSADRAIN, saved_attributes)


def _relay_console(child: process.ChildProcess) -> int:
    """Relay the terminal until the shell's exit marker, since some machines cannot power off."""
    assert child.stdin
    assert child.stdout
    serial_input_fd, serial_output_fd = child.stdin.fileno(), child.stdout.fileno()
    recent_output, pending_input, is_ready = b"", b"", False
    while True:
        # Input is buffered until the shell is ready, because the serial driver would discard it.
        write_fds = [serial_input_fd] if is_ready and pending_input else []
        ready_fds = process.wait_for_descriptors([_STDIN_FD, serial_output_fd], write_fds)
        if _STDIN_FD in ready_fds:
            input_bytes = os.read(_STDIN_FD, 4096)
            if not input_bytes or _QUIT_KEY in input_bytes:
                return 0
            pending_input += input_bytes
        if serial_input_fd in ready_fds:
            pending_input = pending_input[os.write(serial_input_fd, pending_input[:512]) :]
        if serial_output_fd in ready_fds:
            if not (data := os.read(serial_output_fd, 4096)):
                raise GuestConnectionError("the machine stopped")
            with open(_STDOUT_FD, "wb", closefd=False) as stdout:
                stdout.write(data)
            recent_output = recent_output[-512:] + data
            is_ready |= _READY_MARKER in recent_output
            if exit_match := _EXIT_MARKER.search(recent_output):
                return int(exit_match[1])
            if _PANIC_MARKER.search(recent_output):
                raise GuestConnectionError("the kernel panicked")


def find_debugger() -> Path:
    """Prefer gdb-multiarch: on Debian, plain gdb supports only the host's architecture."""
    return process.find_program("gdb" if not shutil.which("gdb-multiarch") else "gdb-multiarch")


def run_debugger(
    qemu_command: Sequence[str],
    log_path: Path,
    symbol_file: Path,
    slide: int,
    source_root: Path,
    gdb_commands: Sequence[str],
) -> int:
    """Start `qemu_command` with its CPUs halted, attach gdb, and return gdb's exit status."""
    # Any client of the gdb stub controls the guest, so the socket is in a private directory.
    with (
        tempfile.TemporaryDirectory(prefix="kxlab-gdb-") as directory,
        log_path.open("wb") as log_file,
    ):
        socket_path = Path(directory) / "stub"
        stub_arguments = [
            "-chardev",
            f"socket,id=stub,path={str(socket_path).replace(',', ',,')},server=on,wait=off",
        ]
        with process.spawn_process(
            [*qemu_command, *stub_arguments, "-gdb", "chardev:stub", "-S"], stdout=log_file
        ) as qemu:
            while not socket_path.exists():
                if qemu.poll() is not None:
                    raise HostError(
                        "QEMU did not start", log_path.read_text(errors="replace")[-500:]
                    )
                time.sleep(0.02)
            commands = [
                f"set substitute-path {SOURCE_MOUNT_POINT} {_quote_gdb_path(source_root)}",
                f"symbol-file -o {slide % 2**64:#x} {_quote_gdb_path(symbol_file)}",
                f"target remote {socket_path}",
                *gdb_commands,
            ]
            # An ELF file can name scripts for gdb to auto-load, and this kernel is untrusted.
            arguments = [
                "-q",
                "-iex",
                "set auto-load off",
                "-iex",
                "set confirm off",
                str(symbol_file),
            ]
            arguments += [argument for command in commands for argument in ("-ex", command)]
            # SIGINT is delivered to this process too, but only gdb should handle it.
            previous_handler = signal.signal(signal.SIGINT, lambda *_: None)
            try:
                return process.run_interactive_command([find_debugger(), *arguments])
            finally:
                signal.signal(signal.SIGINT, previous_handler)


def _quote_gdb_path(path: Path) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", str(path)) + '"'
