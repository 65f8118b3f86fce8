"""A QEMU command that runs each `-accel kvm` guest inside an emulated machine.

Usage: nested_kvm_launcher.py SETTINGS_FILE QEMU_ARGUMENT...

support/nested_kvm.py writes SETTINGS_FILE. This process becomes the outer QEMU, so that kxlab's
watchdog, its vCPU pinning and its signals act on the machine that runs the guest.
"""

import json
import os
import shlex
import sys
import tempfile
from pathlib import Path

COMMAND_DISK_BYTES = 64 * 1024
HOST_MOUNT_POINT = "/host"


def split_arguments(arguments):
    """Return the arguments of the inner QEMU, and those that describe the host's process."""
    inner_arguments, outer_arguments = [], []
    remaining_arguments = iter(arguments)
    for argument in remaining_arguments:
        if argument in ("-pidfile", "-name"):
            outer_arguments += [argument, next(remaining_arguments)]
        elif argument in ("-kernel", "-initrd"):
            inner_arguments += [argument, HOST_MOUNT_POINT + next(remaining_arguments)]
        elif argument == "-fsdev":
            options = next(remaining_arguments).replace("path=", f"path={HOST_MOUNT_POINT}")
            inner_arguments += [argument, options]
        else:
            inner_arguments.append(argument)
    return inner_arguments, outer_arguments


def create_command_disk(script):
    """Return an inheritable descriptor of a disk image that holds `script`."""
    descriptor, path = tempfile.mkstemp()
    os.unlink(path)
    os.set_inheritable(descriptor, True)
    os.write(descriptor, script.encode().ljust(COMMAND_DISK_BYTES, b"\0"))
    return descriptor


def format_drive_arguments(descriptor):
    return ["-drive", f"file=/proc/self/fd/{descriptor},format=raw,if=virtio,readonly=on"]


def main(settings_path, *arguments):
    settings = json.loads(Path(settings_path).read_text())
    program = settings["command"][0]
    if "kvm" not in arguments:
        os.execv(program, [program, *arguments])
    inner_arguments, outer_arguments = split_arguments(arguments)
    script = f"{settings['prologue']}\nexec {shlex.join([Path(program).name, *inner_arguments])}\n"
    outer_arguments += format_drive_arguments(create_command_disk(script))
    outer_arguments += ["-incoming", f"exec:cat {shlex.quote(settings['snapshot'])}"]
    command = settings["command"]
    if "-pidfile" in outer_arguments:
        # kxlab pins as many vCPU threads as the guest has, which may be fewer than the machine's.
        command = [argument.replace("thread=multi", "thread=single") for argument in command]
    os.execv(program, [*command, "-serial", "null", *outer_arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
