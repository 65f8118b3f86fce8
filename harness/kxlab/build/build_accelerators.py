"""Helper programs that are mounted in a sandboxed build. They reduce its time, not its output."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from kxlab import process
from kxlab.build.compiler_identity import get_compiler_identity
from kxlab.build.toolchain import find_host_compiler
from kxlab.cache import Cache, compute_digest

MOUNT_POINT = Path("/kxlab/aids")
PRELOAD_LIBRARY, MAKE_SHELL = MOUNT_POINT / "huge_pages.so", MOUNT_POINT / "shortcuts.sh"
RECORDING_SHELL = MOUNT_POINT / "record_symbols.sh"
PROBE_CACHE_NAME = ".kxlab-answers"  # a subdirectory of the output directory

_PACKAGE_DIRECTORY = Path(__file__).parent


def ensure_accelerators(cache: Cache) -> Path:
    library_source = _PACKAGE_DIRECTORY / "huge_pages.c"
    scripts = {
        shell.name: (_PACKAGE_DIRECTORY / shell.name).read_bytes()
        for shell in (MAKE_SHELL, RECORDING_SHELL)
    }
    compiler = find_host_compiler()

    def populate_entry(entry_directory: Path) -> None:
        options = ["-std=c23", "-O2", "-shared", "-fPIC"]
        process.run_command(
            [compiler, *options, library_source, "-o", entry_directory / PRELOAD_LIBRARY.name]
        )
        for name, script in scripts.items():
            (entry_directory / name).write_bytes(script)
            (entry_directory / name).chmod(0o755)

    key = compute_digest(
        library_source.read_bytes(), *scripts.values(), get_compiler_identity(compiler)
    )
    return cache.ensure_entry("tools", f"aids-{key}", populate_entry)


@contextmanager
def use_probe_cache(cache: Cache, build_key: str, output_directory: Path) -> Iterator[None]:
    """Restore the compiler probe results of `build_key` to `output_directory`, then cache them."""
    probe_cache = output_directory / PROBE_CACHE_NAME
    if cached_entry := cache.get_entry("answers", build_key):
        shutil.copytree(cached_entry / PROBE_CACHE_NAME, probe_cache, dirs_exist_ok=True)
    yield
    if probe_cache.is_dir() and not probe_cache.is_symlink():
        cache.ensure_entry(
            "answers",
            build_key,
            lambda entry_directory: probe_cache.rename(entry_directory / PROBE_CACHE_NAME),
        )


def create_shell_environment(objects: Collection[str], output_mount_point: Path) -> dict[str, str]:
    """The environment for MAKE_SHELL, in a make run that compiles only `objects`."""
    directories = {
        str(parent) for object_path in objects for parent in PurePosixPath(object_path).parents
    }
    return {
        "KXLAB_DIRECTORIES": " ".join(directories),
        "KXLAB_PROBE_CACHE": str(output_mount_point / PROBE_CACHE_NAME),
    }


def create_recording_environment(changed_paths: Collection[str]) -> dict[str, str]:
    """The environment for RECORDING_SHELL, whether make or MAKE_SHELL starts it."""
    names = sorted({f"/{PurePosixPath(path).name}" for path in changed_paths})
    return {"KXLAB_NEXT_SHELL": str(RECORDING_SHELL), "KXLAB_CHANGED_NAMES": "\n".join(names)}
