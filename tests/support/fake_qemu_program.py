"""The fake QEMU's executable. support/fake_qemu.py describes its behaviour.

It starts once per boot, so it imports nothing from kxlab and runs under `python -IS`.
Usage: fake_qemu_program.py OBJDUMP [QEMU OPTION]...
"""

import os
import re
import signal
import subprocess
import sys
from collections import Counter
from itertools import pairwise
lazy import tempfile

BOOT = "boot"
EXIT_SKIP = 4
BATCH_COUNT = 3
OPERATION_COUNT = 10
PATH_SAMPLE_COUNT = 15
SWITCH_STEPS = ("switch", "switch-pipe", "switch-idle", "switch-thread")
# For each step, its trace windows and the kernel function that runs in each.
SYNC_CORE_WINDOWS = {
    "sync_core.borrowed_mm": {"registered": "return_from_idle", "unregistered": "schedule"},
    "sync_core.other_cpu": {"ipi": "membarrier_ipi", "alone": "schedule"},
    "sync_core.switch_back": {"deferred": "flush_deferred", "undisturbed": "schedule"},
}
TAINT_WARN = 1 << 9

SYMBOL = re.compile(r"(?m)^([0-9a-f]+) .{6}F \S+\t([0-9a-f]+) +(?:\S+ +)?(\S+)$")
FUNCTION_HEADER = re.compile(r"(?m)^([0-9a-f]+) <\S+> \(File Offset: 0x([0-9a-f]+)\):$")
INSTRUCTION = re.compile(r"(?m)^ *([0-9a-f]+):\t([0-9a-f ]+)\t(.*)$")
EVENT = re.compile(rb"@fake\|([a-z_]+)\|([^|\0]*)\|([^|\0]*)\|([^\0]*)\0")
# A newc header: the file size is its seventh field. The name follows it.
CPIO_ENTRY = re.compile(rb"070701[0-9A-Fa-f]{48}([0-9A-Fa-f]{8})[0-9A-Fa-f]{48}(kxlab/[^\0]+)\0")


class Image:
    """The functions and the events of a kernel image, which is an ELF file with symbols."""

    def __init__(self, path, objdump):
        with open(path, "rb") as file:
            data = file.read()
        listing = subprocess.check_output([objdump, "-tdwzF", path], text=True)
        header_address, header_offset = FUNCTION_HEADER.search(listing).groups()
        file_offset = int(header_offset, 16) - int(header_address, 16)
        instructions = [
            (int(address, 16), len(encoding.replace(" ", "")) // 2, text)
            for address, encoding, text in INSTRUCTION.findall(listing)
        ]
        self.blocks, self.callees = {}, {}
        for start_text, size_text, name in SYMBOL.findall(listing):
            start, size = int(start_text, 16), int(size_text, 16)
            block_fields, self.callees[name] = [f"{start:x}"], []
            for address, length, text in instructions:
                if start <= address < start + size:
                    block_fields.append(data[address + file_offset :][:length].hex())
                    self.callees[name] += re.findall(r"<([\w.]+)>", text)
            self.blocks[name] = " ".join(block_fields)
        self.events = [[field.decode() for field in event] for event in EVENT.findall(data)]

    def count_calls(self, function, callers=()):
        """Return each function's call count for one call of `function`: one per call site."""
        if function not in self.blocks or function in callers:
            return Counter()
        call_counts = Counter([function])
        for callee in self.callees[function]:
            call_counts += self.count_calls(callee, (*callers, function))
        return call_counts


class Trace:
    """Writes the format of harness/plugin/trace.c, with one block per function."""

    def __init__(self, file, image):
        self.file, self.image, self.block_ids = file, image, {}

    def execute_function(self, function, repeat_count=1):
        for name, call_count in self.image.count_calls(function).items():
            if name not in self.block_ids:
                self.block_ids[name] = len(self.block_ids) + 1
                print("B", self.block_ids[name], self.image.blocks[name], file=self.file)
            if run_count := call_count * repeat_count:
                print("C", self.block_ids[name], run_count, run_count, file=self.file)

    def write_mark(self, text):
        print(f"S\nM {text}", file=self.file, flush=True)

    def write_windows(self, name, function, operation_count):
        for _ in range(BATCH_COUNT):
            self.write_mark("open")
            self.execute_function(function, operation_count)
            self.write_mark("close")
            self.write_mark(f"keep {name} {operation_count}")


class Guest:
    """Runs the plan in the initramfs as rootfs/guest/init.c does."""

    def __init__(self, image, files, trace):
        self.image, self.files, self.trace = image, files, trace
        self.environment, self.taint = {"PATH": os.defpath}, 0

    def run_plan(self):
        print_kernel_log("Linux version 6.12.0-mini")
        self.trace.execute_function("start_kernel")
        self.raise_events(BOOT)
        steps = []
        for line in self.files["kxlab/plan"].decode().splitlines():
            if setting := re.fullmatch(r"([^= ]+)=(.*)", line):
                self.environment[setting[1]] = setting[2]
            else:
                steps.append(line.partition(" ")[::2])
        print_kernel_log("ktap: KTAP version 1", f"ktap: 1..{len(steps)}")
        for step_number, (name, program) in enumerate(steps, 1):
            print_kernel_log(f"ktap: # run {name}")
            self.trace.write_mark(f"run {name}")
            status = self.run_step(name, program)
            if status == 0:
                print_kernel_log(f"ktap: ok {step_number} {name}")
            elif status == EXIT_SKIP:
                print_kernel_log(f"ktap: ok {step_number} {name} # SKIP")
            else:
                cause = f"exit {status}" if status > 0 else f"signal {-status}"
                print_kernel_log(f"ktap: not ok {step_number} {name} # {cause}")
        self.trace.write_mark("finish")
        print_kernel_log(f"ktap: # end tainted={self.taint}")

    def run_step(self, name, program):
        """Return the step's exit status, or its negated signal number."""
        self.trace.execute_function("on_" + re.sub(r"\W", "_", name))
        if status := self.raise_events(name):
            return status
        if program:
            return self.run_program(self.files[program.removeprefix("/")])
        if name.startswith("path."):
            return self.run_path(name.removeprefix("path."))
        if name in SWITCH_STEPS:
            self.trace.write_windows(name, "sys_sched_yield", OPERATION_COUNT)
            self.trace.write_windows(name, "sys_sched_yield", 0)
            print_output(f"kxlab-fact bench.{name}.unit switch".encode())
        for window, function in SYNC_CORE_WINDOWS.get(name, {}).items():
            self.trace.write_windows(f"sync_core.{window}", function, 1)
        return 0

    def run_path(self, name):
        function = "path_" + name.replace("-", "_")
        if function not in self.image.blocks:
            return EXIT_SKIP
        self.trace.write_mark(f"run {name}")
        for _ in range(PATH_SAMPLE_COUNT // BATCH_COUNT):
            self.trace.write_windows(f"path.{name}", function, 1)
        self.trace.write_mark("run set-up")
        return 0

    def run_program(self, executable):
        """Run a script or a native program on the host. A foreign program passes."""
        with open(sys.executable, "rb") as interpreter:
            host_machine = interpreter.read(20)[18:]
        if executable.startswith(b"\x7fELF") and executable[18:20] != host_machine:
            return 0
        with tempfile.TemporaryDirectory() as directory:
            path = os.path.join(directory, "program")
            with open(path, "wb") as file:
                file.write(executable)
            os.chmod(path, 0o700)
            completed = subprocess.run(
                [path],
                cwd=directory,
                env=self.environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        print_output(completed.stdout)
        return completed.returncode

    def raise_events(self, current_step):
        """Act on the image's events for `current_step`, and return the exit status they set."""
        status = 0
        for kind, step, location, text in self.image.events:
            if step != current_step:
                continue
            match kind:
                case "printk":
                    print_kernel_log(*text.splitlines())
                case "warn":
                    self.taint |= TAINT_WARN
                    print_kernel_log(
                        "------------[ cut here ]------------",
                        f"WARNING: CPU: 0 PID: 1 at {location} {text}+0x1c/0x2a0",
                        "Call Trace:",
                        f" {text}+0x1c/0x2a0",
                        "---[ end trace 0000000000000000 ]---",
                    )
                case "lockdep":
                    print_kernel_log(
                        "=" * 54,
                        "WARNING: possible circular locking dependency detected",
                        "init/1 is trying to acquire lock:",
                        f"ffff888003a1c0d8 ({text}){{+.+.}}-{{3:3}}, at: schedule+0x1c/0x2a0",
                    )
                case "panic":
                    print_kernel_log(f"Kernel panic - not syncing: {text}")
                    sys.exit()
                case "soft_lockup":
                    print_kernel_log("watchdog: BUG: soft lockup - CPU#0 stuck for 22s! [init:1]")
                    sys.exit()
                case "hang":
                    signal.pause()
                case "fail" | "skip":
                    print_output(text.encode())
                    status = 1 if kind == "fail" else EXIT_SKIP
                case _:
                    raise ValueError(f"unknown event kind {kind!r}")
        return status


def print_kernel_log(*lines):
    for line in lines:
        print(f"[    1.000000] {line}", end="\r\n", flush=True)


def print_output(output):
    """Relay a step's output, escaped as in rootfs/guest/ktap.c."""
    for line in output.splitlines():
        escaped = re.sub(rb"[^ -\[\]-~]", lambda match: b"\\x%02x" % match[0][0], line)
        print_kernel_log(f"ktap: # > {escaped.decode()}")


def read_initramfs(path):
    """The files below /kxlab, by path without the leading slash."""
    with open(path, "rb") as file:
        archive = file.read()
    files = {}
    for entry in CPIO_ENTRY.finditer(archive):
        start = entry.end() + -len(entry[0]) % 4
        files[entry[2].decode()] = archive[start : start + int(entry[1], 16)]
    return files


def main(objdump, *arguments):
    if "--version" in arguments:
        print("QEMU emulator version 10.0.0 (fake)")
        return
    options = dict(pairwise(arguments))
    if options["-accel"] == "kvm":
        sys.exit("failed to initialize kvm: No such file or directory")
    trace_path = os.devnull
    if trace_option := re.search(r",out=((?:[^,]|,,)+)", options.get("-plugin", "")):
        trace_path = trace_option[1].replace(",,", ",")
    image = Image(options["-kernel"], objdump)
    with open(trace_path, "w") as trace_file:
        Guest(image, read_initramfs(options["-initrd"]), Trace(trace_file, image)).run_plan()


if __name__ == "__main__":
    main(*sys.argv[1:])
