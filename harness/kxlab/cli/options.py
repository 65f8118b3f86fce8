"""Options that several commands share."""

from typing import Annotated, Literal

import typer


def create_option(name: str, metavar: str, help_text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(
        name, metavar=metavar, help=help_text, show_default=False
    )
    return option


OptionValues = list[str] | None

Change = Annotated[
    OptionValues,
    typer.Argument(
        metavar="RANGE|PATCH",
        help="A git range such as HEAD~3.., or patches: files, a directory, an mbox, a link. "
        "Default: the current branch, with uncommitted edits.",
        show_default=False,
    ),
]
Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Show every figure, and not only the summary.")
]
Tree = Annotated[
    str,
    create_option(
        "--tree",
        "DIR",
        "A kernel tree or tarball. Default: the tree around the current directory, "
        "or else the distribution's 6.12.",
    ),
]
Base = Annotated[
    str,
    create_option(
        "--base",
        "REV",
        "The revision to compare with. Default: where the branch left its upstream; "
        "HEAD for patches.",
    ),
]
Head = Annotated[str, create_option("--head", "REV", "The patched side. Default: the work tree.")]
Patch = Annotated[
    OptionValues,
    create_option(
        "--patch",
        "PATH",
        "A patch, a directory, an mbox, a link, or - for standard input. Repeatable.",
    ),
]
Prereq = Annotated[
    OptionValues, create_option("--prereq", "PATH", "Like --patch, but on both sides.")
]
Arch = Annotated[
    OptionValues,
    create_option(
        "--arch", "A,B", "Architectures. Default: x86_64, arm64, riscv64, s390x, sparc64."
    ),
]
Cc = Annotated[
    OptionValues,
    create_option("--cc", "gcc,clang", "gcc, clang, or llvm for LLVM=1. A version: clang-19."),
]
Profile = Annotated[
    OptionValues,
    create_option(
        "--profile",
        "P,Q",
        "Configs, which compose: defconfig+size. auto picks what builds the change. Default: lean.",
    ),
]
Config = Annotated[
    str, create_option("--config", "FILE", "Your own .config, or a fragment to add.")
]
Append = Annotated[OptionValues, create_option("--append", "TEXT", "Kernel parameters.")]
AppendAxis = Annotated[
    OptionValues,
    create_option(
        "--append", "TEXT", "Kernel parameters. Repeat it for a target each; '' is none."
    ),
]
Bench = Annotated[
    OptionValues, create_option("--bench", "A,B", "Further benchmarks: see `kxlab bench`.")
]
Icache = Annotated[
    str,
    create_option(
        "--icache", "SIZE:WAYS:LINE", "The benchmarks' simulated cache. Default: 32K:8:64."
    ),
]
Rootfs = Annotated[
    str,
    create_option(
        "--rootfs", "NAME|FILE", "builtin, busybox, debian, buildroot, or a cpio, tar or directory."
    ),
]
Package = Annotated[
    OptionValues, create_option("--package", "P,Q", "Packages for a debian or buildroot root.")
]
Buildroot = Annotated[
    str, create_option("--buildroot", "DIR", "Your own Buildroot, in place of the LTS release.")
]
Runner = Annotated[
    str, create_option("--runner", "qemu|virtme-ng", "What boots the guests. Default: qemu.")
]
Accel = Annotated[
    Literal["auto", "kvm", "tcg"],
    typer.Option(help="Add a smoke boot under KVM: if a trial works, always, or never."),
]
Test = Annotated[
    OptionValues, create_option("--test", "FILE", "Your own C file or script. Repeatable.")
]
Kselftest = Annotated[
    OptionValues, create_option("--kselftest", "A,B", "kselftests of the tree under test.")
]
Kunit = Annotated[
    OptionValues, create_option("--kunit", "A,B", "KUnit suites of the tree under test.")
]
Check = Annotated[
    OptionValues,
    create_option(
        "--check",
        "A,B",
        "Run only these checks: compile, series, boot, size, bench, syscalls, sanitize, tests.",
    ),
]
Skip = Annotated[OptionValues, create_option("--skip", "A,B", "Skip these checks.")]
Accept = Annotated[
    OptionValues,
    create_option(
        "--accept",
        "KEY[=REASON]",
        "Accept the finding or missing result with this key. Repeatable.",
    ),
]
AcceptGrowth = Annotated[
    str, create_option("--accept-growth", "REASON", "Report growth past a budget, but do not fail.")
]
OutputDirectory = Annotated[
    str,
    create_option(
        "--out",
        "DIR",
        "For result.json, report.html and the logs. Default: a new directory in the cache.",
    ),
]
Jobs = Annotated[
    int,
    typer.Option(
        "--jobs", "-j", min=0, max=4096, show_default=False, help="CPUs to use. Default: all."
    ),
]
Unconfined = Annotated[
    bool,
    typer.Option(
        "--unconfined", help="Build without bubblewrap. The patch's Makefiles get all your rights."
    ),
]


def split_values(values: OptionValues) -> tuple[str, ...]:
    """Flatten the comma-separated `values` of a repeatable option."""
    return tuple(
        item.strip() for value in values or () for item in value.split(",") if item.strip()
    )
