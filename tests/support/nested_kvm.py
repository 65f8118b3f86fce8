"""A working KVM on any host: Debian's kernel and QEMU, in a machine that emulates virtualisation.

kxlab itself runs on the host. `install_launcher` gives it a QEMU command that restores a snapshot
of the outer machine for each KVM boot, and starts the guest in there with kxlab's own arguments.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from kxlab.cache import Cache, compute_digest
from kxlab.config.architecture import get_arch
from kxlab.guest import qemu
from kxlab.rootfs.apt import AptArchive, AptClient, extract_errors, find_debian_archive
from support import nested_kvm_launcher

DEBIAN_SUITE = "bookworm"
BOOT_TIMEOUT_SECONDS = 900
MODULE_PATTERNS = ("virtio*", "9p*", "netfs", "fscache", "irqbypass", "kvm*", "ccp", "rng-core")

# The host stands in for the outer machine, which has the guest's architecture and a /dev/kvm.
# A nested guest starts far more slowly than one on real hardware.
KXLAB_SCRIPT = """
from kxlab.checks import wide_targets
lazy from kxlab.cli.main import main
from kxlab.guest import kvm, qemu

wide_targets.select_wide_targets = lambda context: []
kvm.is_native = lambda arch: True
kvm._PROBE_IDLE_TIMEOUT = 15
qemu.KVM_DEVICE = "/dev/null"
main()
"""

# QEMU refuses a snapshot while a 9p file system is mounted, so that follows the restore.
# A virtio port can be opened only once, and virtme-ng reopens its streams: hence the pipes.
INIT_SCRIPT = f"""#!/bin/busybox sh
/bin/busybox mkdir -p /applets /proc /sys /tmp {nested_kvm_launcher.HOST_MOUNT_POINT}
/bin/busybox --install -s /applets
export PATH=/usr/bin:/bin:/sbin:/applets
mount -t devtmpfs none /dev; mount -t proc none /proc; mount -t sysfs none /sys
/sbin/depmod
/sbin/modprobe -qa virtio_pci virtio_blk virtio_console 9pnet_virtio 9p kvm-amd
test -c /dev/kvm && echo "outer machine: ready" || echo "outer machine: no KVM"
until head -c 1 /dev/vda | grep -q '[a-z]'; do sleep 0.1; done
tr -d '\\0' </dev/vda >/command
mount -t 9p -o trans=virtio,ro,msize=512000,cache=loose host {nested_kvm_launcher.HOST_MOUNT_POINT}
{{ sh /command </dev/null | cat >"$(echo /dev/vport*p1)"; }} 2>&1 | cat >"$(echo /dev/vport*p2)"
poweroff -f
"""


@dataclass(frozen=True)
class OuterMachine:
    qemu_package: str
    arguments: tuple[str, ...]
    accelerator: str


OUTER_MACHINES = {
    # The emulated XSAVE reports inconsistent sizes, about which Linux warns.
    # Where its CPUs share a thread, QEMU 7.2 often ends a nested guest with a double fault.
    "x86_64": OuterMachine(
        "qemu-system-x86", ("-machine", "q35", "-cpu", "EPYC,+svm,+npt,-xsave"), "tcg,thread=multi"
    ),
    "arm64": OuterMachine(
        "qemu-system-arm",
        ("-machine", "virt,virtualization=on,gic-version=3", "-cpu", "neoverse-n1"),
        "tcg,thread=single",
    ),
}


def run_kxlab(*arguments, **options):
    """Run kxlab as on a host that has KVM for every architecture. `options` are subprocess's."""
    return subprocess.run([sys.executable, "-c", KXLAB_SCRIPT, *arguments], **options)


def install_launcher(directory, arch_name, *, has_kvm=True):
    """Write the QEMU command for `arch_name` into `directory`, which is for KXLAB_QEMU_DIR."""
    arch = get_arch(arch_name)
    with Cache() as cache:
        root_entry = cache.ensure_entry(
            "roots",
            f"nested-{compute_digest(arch_name, DEBIAN_SUITE, MODULE_PATTERNS)}",
            lambda entry: _unpack_packages(entry, arch),
        )
        outer_command = _build_outer_command(Path(), arch)
        version = qemu.get_version(arch.qemu.program)
        key = compute_digest(root_entry.name, INIT_SCRIPT, outer_command, version)
        machine_entry = cache.ensure_entry(
            "roots", f"nested-{key}", lambda entry: _create_snapshot(entry, root_entry, arch)
        )
    directory.mkdir(parents=True)
    settings = {
        "command": _build_outer_command(machine_entry, arch),
        "snapshot": str(machine_entry / "snapshot"),
        "prologue": "true" if has_kvm else "rm /dev/kvm",
    }
    (directory / "settings.json").write_text(json.dumps(settings))
    program = shutil.copy(nested_kvm_launcher.__file__, directory)
    command = [sys.executable, "-IS", str(program), str(directory / "settings.json")]
    launcher = directory / Path(arch.qemu.program).name
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    launcher.chmod(0o755)


def _unpack_packages(entry, arch):
    """Unpack Debian's kernel, the modules in MODULE_PATTERNS, QEMU and BusyBox in entry/root."""
    apt_directory, root = entry / "apt", entry / "root"
    apt_directory.mkdir()
    root.mkdir()
    archive = AptArchive("Debian", find_debian_archive().uri, DEBIAN_SUITE)
    client = AptClient(apt_directory, archive, arch.userland.debian)
    packages = [
        f"linux-image-{arch.userland.debian}",
        "tiny-initramfs",  # the smallest package that satisfies the kernel's dependency
        OUTER_MACHINES[arch.name].qemu_package,
        "ipxe-qemu",
        "busybox-static",
    ]
    completed = client.run_apt_get("install", "--download-only", *packages)
    assert not completed.status, extract_errors(completed)
    for package in apt_directory.glob("archives/*.deb"):
        filters = ["--exclude=./usr/share/doc", "--exclude=./usr/share/locale", "--exclude=gconv"]
        if package.name.startswith("linux-image-6"):
            filters = ["--include=./boot/vmlinuz*"]
            filters += [f"--include=*/{pattern}.ko" for pattern in MODULE_PATTERNS]
        with subprocess.Popen(
            ["dpkg-deb", "--fsys-tarfile", package], stdout=subprocess.PIPE
        ) as reader:
            # bsdtar fails for a pattern that matches nothing, such as a built-in module's.
            command = ["bsdtar", "-xf", "-", "-C", root, *filters]
            subprocess.run(command, stdin=reader.stdout, stderr=subprocess.DEVNULL)
    shutil.rmtree(apt_directory)


def _build_outer_command(entry, arch):
    """The outer machine, without its console and its command disk."""
    machine = OUTER_MACHINES[arch.name]
    command = [shutil.which(arch.qemu.program), *machine.arguments]
    command += ["-accel", machine.accelerator, "-smp", "2", "-m", "1536"]
    command += ["-nodefaults", "-display", "none", "-no-reboot"]
    command += ["-kernel", str(entry / "kernel"), "-initrd", str(entry / "initramfs")]
    # A snapshot loses the EL2 timer, which an arm64 kernel uses unless it runs at EL1 (nvhe).
    parameters = "no_timer_check mitigations=off panic=-1 kvm-arm.mode=nvhe"
    command += ["-append", f"console={arch.qemu.console} {parameters}"]
    share_options = "security_model=none,readonly=on,multidevs=remap"
    command += ["-virtfs", f"local,path=/,mount_tag=host,{share_options}"]
    command += ["-device", "virtio-serial-pci"]
    for descriptor in (1, 2):
        command += ["-chardev", f"file,id=fd{descriptor},path=/dev/fd/{descriptor},append=on"]
        command += ["-device", f"virtserialport,chardev=fd{descriptor},nr={descriptor}"]
    return command


def _create_snapshot(entry, root_entry, arch):
    """Boot the outer machine until it waits for a command, and save it as entry/snapshot."""
    [kernel] = root_entry.glob("root/boot/vmlinuz*")
    shutil.copy(kernel, entry / "kernel")
    (entry / "init").write_text(INIT_SCRIPT)
    (entry / "init").chmod(0o755)
    archive_command = ["bsdtar", "-cf", "initramfs", "--format=newc", "--exclude=./boot", "init"]
    subprocess.run([*archive_command, "-C", root_entry / "root", "."], cwd=entry, check=True)
    console_log, disk = entry / "console.log", nested_kvm_launcher.create_command_disk("")
    console_log.touch()
    command = [*_build_outer_command(entry, arch), "-serial", f"file:{console_log}"]
    command += ["-monitor", "stdio", *nested_kvm_launcher.format_drive_arguments(disk)]
    with subprocess.Popen(
        command, cwd=entry, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[disk]
    ) as machine:
        os.close(disk)
        try:
            _wait_until_ready(machine, console_log)
            machine.communicate(
                b'migrate_set_parameter max-bandwidth 10G\nmigrate "exec:cat >snapshot"\nquit\n',
                BOOT_TIMEOUT_SECONDS,
            )
        finally:
            machine.kill()


def _wait_until_ready(machine, console_log):
    deadline = time.monotonic() + BOOT_TIMEOUT_SECONDS
    while "outer machine: ready" not in (text := console_log.read_text(errors="replace")):
        is_booting = machine.poll() is None and "outer machine: no KVM" not in text
        assert is_booting, text[-3000:]
        assert time.monotonic() < deadline, text[-3000:]
        time.sleep(0.2)
