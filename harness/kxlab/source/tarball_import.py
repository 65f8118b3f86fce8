"""Recognises a kernel tree, and imports one from a tarball."""

from collections.abc import Callable
from pathlib import Path

from kxlab import process
from kxlab.errors import HostError, InputError
from kxlab.source.store import DISK_FULL, Source, SourceStore

MAX_UNPACKED_BYTES = 16 * 10**9  # Linux 6.12 has 1.5 GB
TOP_LEVEL_DIRECTORY_PATTERN = (
    "Documentation|LICENSES|arch|block|certs|crypto|drivers|fs|include|init|io_uring|ipc"
    "|kernel|lib|mm|net|rust|samples|scripts|security|sound|tools|usr|virt"
)

TreeCleaner = Callable[[Path], None]


def is_kernel_tree(directory: Path) -> bool:
    return all((directory / name).exists() for name in ("Makefile", "Kconfig", "arch"))


def import_tarball(tarball: Path, source_store: SourceStore, clean_tree: TreeCleaner) -> Source:
    def unpack_tarball() -> Source:
        with (
            source_store.cache.create_scratch_directory() as unpack_directory,
            source_store.cache.create_scratch_directory() as staging_directory,
        ):
            _extract_tarball(tarball, unpack_directory)
            # Read-only directories could not be patched, and set-user-ID bits must be cleared.
            process.run_command(["chmod", "-R", "go=,u+rwX,go=u,go-w,a-st", unpack_directory])
            source_roots = [
                path
                for path in (unpack_directory, *unpack_directory.iterdir())
                if is_kernel_tree(path) and not path.is_symlink()
            ]
            if not source_roots:
                raise InputError(f"{tarball} contains no kernel tree")
            source_roots[0].rename(staging_directory / "src")
            if has_build_output(staging_directory / "src"):
                clean_tree(staging_directory / "src")
            return source_store.import_scratch_directory(staging_directory)

    file_stat = tarball.stat()
    return source_store.get_or_import(
        ("tar", str(tarball), file_stat.st_size, file_stat.st_ctime_ns), unpack_tarball
    )


def has_build_output(source_root: Path) -> bool:
    """Whether `source_root` needs `make mrproper` before kbuild accepts it as a source tree."""
    patterns = (".config", "include/config", "arch/*/include/generated")
    return any(next(source_root.glob(pattern), None) for pattern in patterns)


def _extract_tarball(tarball: Path, output_directory: Path) -> None:
    """Extract `tarball` with GNU tar, which writes nothing outside `output_directory`.

    tar lists each member as it extracts it, so extraction stops at MAX_UNPACKED_BYTES.
    """
    command = ["tar", "-xvvf", str(tarball), "--no-same-owner", "--numeric-owner", "--exclude=.git"]
    total_bytes, error_lines = 0, list[str]()
    with process.spawn_process(command, cwd=output_directory, env={"XZ_OPT": "-T0"}) as child:
        assert child.stdout
        for line in child.stdout:
            fields = line.split(None, 3)
            is_member = len(fields) == 4 and fields[2].isdigit()
            if not is_member and len(error_lines) < 5:
                error_lines.append(line.decode(errors="replace"))
            if (
                total_bytes := total_bytes + max(int(fields[2]) if is_member else 0, 4096)
            ) > MAX_UNPACKED_BYTES:
                raise InputError(f"{tarball} unpacks to more than {MAX_UNPACKED_BYTES // 10**9} GB")
        if child.wait():
            error_output = "".join(error_lines).strip()
            error_class = (
                HostError if DISK_FULL.search(error_output) or child.returncode < 0 else InputError
            )
            raise error_class(f"cannot unpack {tarball}", error_output)
