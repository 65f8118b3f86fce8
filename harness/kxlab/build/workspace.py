"""Runs kbuild in a private output directory."""

import os
import re
import stat
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kxlab import process
from kxlab.build import build_accelerators, kconfig
from kxlab.build.host_failure import check_disk_space, check_host_failure
from kxlab.build.kernel_build import BuildConfiguration, read_config
from kxlab.build.sandbox import Sandbox
from kxlab.cache import compute_digest, walk_directory
from kxlab.errors import HostError
from kxlab.source.store import OUTPUT_TIME

MAX_LOG_BYTES = 64 * 2**20
IDLE_TIMEOUT_SECONDS = 3600
_COMPILE_PROGRESS_LINE = re.compile(rb"(?m)^  (?:CC|AS) ")


@dataclass
class BuildWorkspace:
    configuration: BuildConfiguration
    sandbox: Sandbox
    job_server: process.JobServer
    report_progress: Callable[[str], None]
    log: bytearray = field(default_factory=bytearray)
    compiled_count: int = 0
    priority: process.Priority = process.Priority.NORMAL
    environment: dict[str, str] = field(default_factory=dict)  # of every make

    @property
    def log_text(self) -> str:
        """The log, with paths relative to the source root."""
        text = self.log.decode(errors="replace").replace(f"{self.sandbox.source_mount_point}/", "")
        return text.replace(f"{self.sandbox.output_mount_point}/", "")

    def run_make(self, *arguments: str) -> bool:
        """Run make, and return whether it succeeded. Raises HostError for a host failure."""
        source_root = str(self.sandbox.source_mount_point)
        return self._run_command(["make", "-C", source_root, *self._variables, *arguments])

    def run_make_in_output(self, *arguments: str, **environment: str) -> bool:
        """As `run_make`, but kbuild starts no sub-make, to which it would not pass -o."""
        command = ["make", *self._get_makefile_options("Makefile"), *self._variables, *arguments]
        return self._run_command(command, **environment)

    def run_descending_make(self, environment: Sequence[str], *arguments: str) -> bool:
        """Run the make that the root Makefile starts for single targets, in its `environment`."""
        # A Makefile wrote `environment`, so it must take effect only inside the sandbox.
        command = [
            "env",
            *environment,
            "make",
            *self._get_makefile_options("scripts/Makefile.build"),
        ]
        return self._run_command(
            [*command, "obj=.", "need-builtin=1", "need-modorder=1", *arguments]
        )

    def run_make_script(self, script: str) -> bool:
        """Run a shell `script` that ends in a make command. $S is the source, and $O the output."""
        directories = map(str, (self.sandbox.source_mount_point, self.sandbox.output_mount_point))
        return self._run_command(
            ["sh", "-c", f'S=$1 O=$2; shift 2; {script} "$@"', "sh", *directories]
        )

    @property
    def _variables(self) -> list[str]:
        output_directory = str(self.sandbox.output_mount_point)
        source_root = str(self.sandbox.source_mount_point)
        return [
            f"O={output_directory}",
            *self.configuration.get_make_variables(source_root, output_directory),
        ]

    def _get_makefile_options(self, makefile: str) -> list[str]:
        source_root = str(self.sandbox.source_mount_point)
        return ["-f", f"{source_root}/{makefile}", "-I", source_root, "-rR"]

    def _run_command(self, make_command: list[str], **variables: str) -> bool:
        command = [*make_command, "-Otarget", "--no-print-directory"]
        env = {"MAKEFLAGS": self.job_server.makeflags, **self.environment, **variables}
        log_offset = len(self.log)
        with (
            self.job_server.acquire_slot(for_make=True, priority=self.priority),
            process.spawn_process(
                self.sandbox.wrap_command(command), env=env, pass_fds=self.job_server.fds
            ) as child,
        ):
            assert child.stdout
            self._read_make_output(child.stdout.fileno())
            status = child.wait()
        if status not in (0, 2):
            log_tail = self.log[log_offset:].decode(errors="replace").strip()[-300:]
            raise HostError(f"make was stopped with status {status}", log_tail)
        if status:
            check_host_failure(
                self.log[log_offset:].decode(errors="replace"), self.sandbox.output_directory
            )
        else:
            # A recipe can ignore a failed write, and leave a truncated file.
            check_disk_space(self.sandbox.output_directory)
        return not status

    def rebuild_objects(self, objects: Collection[str], *make_targets: str) -> bool:
        """As `run_make`, in a finished build in which only the linked `objects` are out of date."""
        if not self.sandbox.accelerator_directory:
            return self.run_make_in_output("-o", "prepare", *make_targets)
        (self.sandbox.output_directory / build_accelerators.PROBE_CACHE_NAME).mkdir(exist_ok=True)
        variables = build_accelerators.create_shell_environment(
            objects, self.sandbox.output_mount_point
        )
        return self.run_make_in_output(
            "-o", "prepare", f"SHELL={build_accelerators.MAKE_SHELL}", *make_targets, **variables
        )

    def _read_make_output(self, fd: int) -> None:
        while process.wait_for_descriptors([fd], timeout=IDLE_TIMEOUT_SECONDS):
            if not (data := os.read(fd, 1 << 16)):
                return
            self.log += data
            if len(self.log) > MAX_LOG_BYTES:
                raise HostError(f"the build printed more than {MAX_LOG_BYTES >> 20} MiB")
            if count := len(_COMPILE_PROGRESS_LINE.findall(data)):
                self.compiled_count += count
                self.report_progress(f"{self.compiled_count} objects")
        raise HostError(f"the build timed out after {IDLE_TIMEOUT_SECONDS} s without output")

    def configure_kernel(self) -> tuple[bool, tuple[str, ...]]:
        """Resolve the Kconfig request. Returns success, and the options added only for booting."""
        request = self.configuration.kconfig_request
        if (
            request.config_target in ("allnoconfig", kconfig.ALLMODCONFIG)
            and not request.complete_config
        ):
            self.write_file(".request", kconfig.render_config(request.options))
            return self.run_make(
                f"KCONFIG_ALLCONFIG={self.sandbox.output_mount_point}/.request",
                request.config_target,
            ), ()
        if request.complete_config:
            self.write_file(
                ".config", kconfig.render_config(kconfig.parse_config(request.complete_config))
            )
        if not self.run_make("olddefconfig" if request.complete_config else request.config_target):
            return False, ()
        initial_config = read_config(self.sandbox.output_directory)
        if not request.options:
            return True, ()
        retained_options = {
            name: value for name, value in initial_config.items() if name not in request.options
        }
        self.write_file(".config", kconfig.render_config(retained_options | request.options))
        return self.run_make("olddefconfig"), kconfig.find_unmet_options(
            request.boot_options, initial_config
        )

    def write_file(self, name: str, text: str) -> None:
        # Untrusted code has run in this directory, and may have created a symbolic link at `name`.
        (self.sandbox.output_directory / name).unlink(missing_ok=True)
        (self.sandbox.output_directory / name).write_bytes(text.encode())

    def sanitize_output(self) -> None:
        """Delete special files and external links from the output, and reset modification times."""
        output_root = os.path.realpath(self.sandbox.output_directory)
        for item in walk_directory(output_root):
            mode = item.stat(follow_symlinks=False).st_mode
            is_internal_link = stat.S_ISLNK(mode) and os.path.realpath(item.path).startswith(
                f"{output_root}/"
            )
            # kbuild's intermediate links are as large as vmlinux, and every link regenerates them.
            is_temporary_link = item.name.startswith(".tmp_vmlinux") and stat.S_ISREG(mode)
            if is_temporary_link or not (
                is_internal_link or stat.S_ISREG(mode) or stat.S_ISDIR(mode)
            ):
                os.unlink(item.path)
            else:
                os.utime(item.path, (OUTPUT_TIME, OUTPUT_TIME), follow_symlinks=False)


def compute_checksum(output_directory: Path) -> str:
    """A digest of the names and contents of the files in `output_directory`."""
    listing = process.run_command(
        ["find", ".", "-type", "f", "-exec", "cksum", "{}", "+"], cwd=output_directory
    )
    return compute_digest(sorted(listing.stdout.splitlines()))


def copy_output(cached_directory: Path, output_directory: Path) -> None:
    """Copy a cached build to `output_directory`, for an incremental build."""
    process.run_command(["cp", "-a", "--reflink=auto", cached_directory, output_directory])
    is_tools_directory = output_directory.name == "tools"
    tools_directory = output_directory if is_tools_directory else output_directory / "tools"
    # Unlike kbuild, tools/ depends on system headers, which are newer than cached output. make
    # would rebuild objtool, and then every object.
    for file in tools_directory.glob("**/.*.cmd"):
        text = file.read_bytes()
        file.unlink()
        file.write_bytes(
            re.sub(rb"(?m)^ +/usr/\S+ \\\n", b"", re.sub(rb"(?m)^ +/usr/\S+$", b"", text))
        )


def copy_prepared_output(
    cached_directory: Path, output_directory: Path, *, with_uapi_headers: bool = False
) -> None:
    """Copy only the parts of a cached build that are required to recompile an object."""
    excluded_patterns = ["*.o", ".*.o.cmd", "*.a", "*.ko", "/vmlinux*", "/arch/*/boot/"]
    if not with_uapi_headers:  # they are nine tenths of the files
        excluded_patterns.append("/usr/include/")
    process.run_command(
        [
            "rsync",
            "-a",
            *(f"--exclude={pattern}" for pattern in excluded_patterns),
            f"{cached_directory}/",
            output_directory,
        ]
    )


def list_linked_objects(output_directory: Path) -> set[str]:
    """The objects that kbuild linked into vmlinux or into modules."""
    objects = set()
    for archive in (output_directory / "vmlinux.a", output_directory / "lib/lib.a"):
        if archive.exists():
            # A thin archive holds only the names, in a table of "NAME/" lines.
            names = re.findall(rb"(?m)^([\w.+/-]+\.o)/$", archive.read_bytes())
            directory = archive.parent.relative_to(output_directory)
            objects |= {os.path.normpath(f"{directory}/{name.decode()}") for name in names}
    for module in list_modules(output_directory):
        object_list = module.with_suffix(".mod")
        objects |= (
            set(object_list.read_text(errors="replace").split()) if object_list.exists() else set()
        )
    return {name for name in objects if not name.startswith(("/", "..")) and "/../" not in name}


def list_modules(output_directory: Path) -> list[Path]:
    order_file = output_directory / "modules.order"
    names = order_file.read_text(errors="replace").split() if order_file.exists() else []
    files = ((output_directory / name).with_suffix(".ko").resolve() for name in names)
    return [
        file for file in files if file.is_relative_to(output_directory.resolve()) and file.exists()
    ]
