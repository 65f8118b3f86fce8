"""What the requested root, runner, tests and benchmarks require of the kernel and the host."""

from collections.abc import Sequence

from msgspec.structs import replace

from kxlab import rootfs
from kxlab.config.architecture import ROOTFS_DIRECTORY, Arch
from kxlab.errors import InputError
from kxlab.guest import programs, virtme
from kxlab.model.spec import Benchmark
from kxlab.rootfs import RootSpec
from kxlab.source.store import Source, SourceStore
from kxlab.workloads import kselftest, kunit, user_tests
from kxlab.workloads.options import JobOptions, get_idle_timeout


def validate_options(options: JobOptions, arch: Arch) -> None:
    """Raise InputError for a request that cannot run on `arch`, before any work is done."""
    rootfs.validate_spec(options.root, [arch])
    user_tests.validate_tests(options, arch)
    get_idle_timeout()
    for benchmark in options.benches:
        if benchmark.packages:
            rootfs.validate_spec(get_benchmark_root(options, benchmark), [arch])
        name = f"{benchmark.name}.c"
        is_user_program = benchmark.is_c and not benchmark.built_in
        if is_user_program and (
            diagnostics := programs.check_benchmark_syntax(arch, name, benchmark.text)
        ):
            raise InputError(f"{name} does not compile for {arch.name}", diagnostics)
    if options.uses_virtme(arch):
        if options.root.name not in ("builtin", "debian"):
            raise InputError(
                f"virtme-ng cannot boot --rootfs {options.root.name}: it needs bash and udev",
                "Leave --rootfs out, or use --rootfs debian.",
            )
        virtme.require_virtme()


def add_shell(root: RootSpec) -> RootSpec:
    return replace(root, name="busybox") if root.name == "builtin" else root


def needs_userland_kernel(options: JobOptions, arch: Arch) -> bool:
    """Whether the user's root or runner cannot run on the main kernel variant."""
    return options.uses_virtme(arch) or bool(rootfs.get_kernel_options(options.root))


def get_userland_options(
    options: JobOptions, arch: Arch, sources: Sequence[Source], source_store: SourceStore
) -> str:
    """One Kconfig fragment for the root, the runner and the tests, so that one build serves all.

    Raises InputError for a kselftest or a KUnit suite that none of `sources` has.
    """
    fragments = [rootfs.get_kernel_options(options.root)]
    if options.uses_virtme(arch) or options.kselftests:
        fragments.append(_read_fragment("userland"))
    if options.uses_virtme(arch):
        fragments.append(virtme.get_kernel_options(arch))
    for name in options.kselftests:
        fragments += (
            _read_fragment("kselftest"),
            kselftest.get_kernel_options(name, sources, source_store),
        )
    for name in options.kunit:
        fragments += (
            _read_fragment("kunit"),
            kunit.get_kernel_options(name, arch, sources, source_store),
        )
    return "\n".join(filter(None, dict.fromkeys(fragments)))


def get_benchmark_root(options: JobOptions, benchmark: Benchmark) -> RootSpec:
    if benchmark.is_c:
        return RootSpec()
    if benchmark.packages:
        user_packages = options.root.packages if options.root.name == "debian" else ()
        return RootSpec("debian", (*benchmark.packages, *user_packages))
    return add_shell(options.root)


def get_benchmark_options(options: JobOptions, benchmark: Benchmark) -> str:
    root_options = rootfs.get_kernel_options(get_benchmark_root(options, benchmark))
    return "\n".join(filter(None, (root_options, benchmark.build)))


def _read_fragment(name: str) -> str:
    return (ROOTFS_DIRECTORY / f"{name}.config").read_text()
