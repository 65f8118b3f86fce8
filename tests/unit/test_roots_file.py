import gzip
import io
import os
import subprocess
import tarfile

import pytest

from kxlab import rootfs
from kxlab.config.architecture import get_arch, parse_arches
from kxlab.errors import InputError
from kxlab.rootfs import RootSpec, tree
from support.roots import (
    create_elf_header,
    create_rootfs_directory,
    list_rootfs_paths,
    prepare_rootfs,
    unpack_rootfs,
)

X86_ARCHES = [get_arch("x86_64")]


@pytest.fixture
def rootfs_directory(tmp_path):
    return create_rootfs_directory(tmp_path / "root")


@pytest.fixture
def prepare_from_path(tmp_path):
    return lambda path, arch="x86_64": prepare_rootfs(RootSpec(str(path)), tmp_path / "cache", arch)


def pack_archive(rootfs_directory, *options, name="image"):
    path = rootfs_directory.parent / name
    owner = ["--uid", "0", "--gid", "0"]
    subprocess.run(
        ["bsdtar", "-cf", path, *owner, *options, "-C", rootfs_directory, "."], check=True
    )
    return path


def create_tar(path, *members):
    with tarfile.open(path, "w") as tar:
        for name, link_target in members:
            info = tarfile.TarInfo(name)
            info.type, info.linkname = (
                (tarfile.SYMTYPE if link_target else tarfile.REGTYPE),
                link_target,
            )
            tar.addfile(info, io.BytesIO())
    return path


def assert_rejected(path, expected_message):
    with pytest.raises(InputError, match=expected_message) as exception_info:
        rootfs.validate_spec(RootSpec(str(path)), X86_ARCHES)
    return exception_info.value


def test_builtin_adds_nothing(tmp_path):
    root = prepare_rootfs(RootSpec(), tmp_path)
    assert (root.cpio, root.directory, root.size) == (None, None, 0)


def test_a_directory_preserves_contents_hard_links_and_symlinks(
    rootfs_directory, prepare_from_path, tmp_path
):
    root = prepare_from_path(rootfs_directory)
    output_directory = unpack_rootfs(root, tmp_path / "out")
    assert (output_directory / "bin/ls").read_bytes() == create_elf_header("x86_64")
    assert (output_directory / "bin/ls").samefile(output_directory / "bin/busybox")
    assert os.readlink(output_directory / "bin/sh") == "/usr/bin/busybox"
    assert (output_directory / "café").read_text() == "odd"
    assert root.cpio.stat().st_size % 4 == 0
    assert root.size == 4 * 4096


@pytest.mark.parametrize("archive_format", ["newc", "odc", "pax", "gnutar"])
@pytest.mark.parametrize("compression", [(), ("--gzip",), ("--xz",), ("--zstd",)])
def test_every_format_gives_the_same_rootfs(
    rootfs_directory, prepare_from_path, archive_format, compression
):
    assert (
        prepare_from_path(
            pack_archive(rootfs_directory, "--format", archive_format, *compression)
        ).key
        == prepare_from_path(rootfs_directory).key
    )


def test_key_depends_on_contents_and_not_timestamps(rootfs_directory, prepare_from_path):
    original_key = prepare_from_path(rootfs_directory).key
    os.utime(rootfs_directory / "café", (1, 1))
    assert prepare_from_path(rootfs_directory).key == original_key
    (rootfs_directory / "café").write_text("ODD")
    assert prepare_from_path(rootfs_directory).key != original_key


def test_concatenated_archives_are_layers(rootfs_directory, prepare_from_path, tmp_path):
    (tmp_path / "top").mkdir()
    (tmp_path / "top/café").write_text("new")
    layers = [
        pack_archive(directory, "--format", "newc").read_bytes()
        for directory in (rootfs_directory, tmp_path / "top")
    ]
    (tmp_path / "both").write_bytes(b"".join(layers))
    output_directory = unpack_rootfs(prepare_from_path(tmp_path / "both"), tmp_path / "out")
    assert (output_directory / "café").read_text() == "new"
    assert (output_directory / "bin/busybox").is_file()


def test_missing_directories_are_created_before_their_files(prepare_from_path, tmp_path):
    assert list_rootfs_paths(prepare_from_path(create_tar(tmp_path / "t", ("/a/b/c", "")))) == [
        "a",
        "a/b",
        "a/b/c",
    ]


def test_a_symlink_to_a_host_path_resolves_inside_the_rootfs(prepare_from_path, tmp_path):
    (tmp_path / "host").mkdir()
    root = prepare_from_path(
        create_tar(tmp_path / "t", ("out", str(tmp_path / "host")), ("out/file", ""))
    )
    assert str(tmp_path / "host/file").lstrip("/") in list_rootfs_paths(root)
    assert not list((tmp_path / "host").iterdir())


def test_invalid_paths_are_rejected(tmp_path):
    assert_rejected(create_tar(tmp_path / "t", ("../file", "")), "not a path inside the root")
    assert_rejected(create_tar(tmp_path / "t", ("a", "b"), ("b", "a"), ("a/file", "")), "loop")


@pytest.mark.parametrize("arch", ["arm64", "s390x"])
def test_an_architecture_mismatch_names_both_architectures(tmp_path, prepare_from_path, arch):
    path = pack_archive(create_rootfs_directory(tmp_path / "root", arch), "--format", "newc")
    assert_rejected(path, f"root for {arch}, not for x86_64")
    assert prepare_from_path(path, arch).size
    with pytest.raises(InputError, match="not for x86_64"):
        prepare_from_path(path)


def test_the_arch_placeholder_selects_one_rootfs_per_architecture(tmp_path):
    for arch in ("x86_64", "s390x"):
        create_rootfs_directory(tmp_path / arch, arch)
    spec = RootSpec(f"{tmp_path}/{{arch}}")
    rootfs.validate_spec(spec, parse_arches(["amd64", "s390"]))
    with pytest.raises(InputError, match=f"no file or directory {tmp_path}/arm64"):
        rootfs.validate_spec(spec, parse_arches(["x86_64", "arm64"]))


@pytest.mark.parametrize(
    "data", [b"", b"\x89PNG" * 300, b"070701" + b"z" * 200, gzip.compress(b"")]
)
def test_a_file_that_is_not_an_archive_is_rejected(tmp_path, data):
    (tmp_path / "junk").write_bytes(data)
    assert_rejected(tmp_path / "junk", "cannot use .*junk as a root")


@pytest.mark.parametrize("options", [("--format", "newc"), ("--format", "newc", "-z"), (), ("-z",)])
def test_a_truncated_archive_is_rejected(rootfs_directory, options):
    (rootfs_directory / "large").write_bytes(os.urandom(1 << 20))
    path = pack_archive(rootfs_directory, *options)
    os.truncate(path, 1 << 19)
    assert_rejected(path, "cannot use")


def test_a_cpio_truncated_between_entries_is_rejected(rootfs_directory):
    path = pack_archive(rootfs_directory, "--format", "newc")
    os.truncate(path, path.read_bytes().rindex(b"070701"))
    assert_rejected(path, "trailer entry")


def test_size_and_entry_limits(rootfs_directory, monkeypatch):
    with (rootfs_directory / "huge").open("wb") as large_file:
        large_file.truncate(tree.MAX_BYTES + 1)
    assert_rejected(rootfs_directory, "more than 1024 MiB")
    assert_rejected(pack_archive(rootfs_directory, "--format", "pax"), "more than 1024 MiB")
    (rootfs_directory / "huge").unlink()
    monkeypatch.setattr(tree, "MAX_ENTRIES", 3)
    assert_rejected(rootfs_directory, "more than 3 entries")


def test_a_misspelt_name_gets_a_suggestion():
    assert "Did you mean busybox?" in assert_rejected("BusyBx", "unknown root").hint


@pytest.mark.parametrize(
    ("spec", "expected_message"),
    [
        (RootSpec("busybox", ("strace",)), "--package needs"),
        (RootSpec("debian", buildroot="."), "--buildroot needs"),
        (RootSpec("debian", ("-oDebug=1",)), "not the name of a Debian package"),
        (RootSpec("debian", ("udev-",)), "not the name of a Debian package"),
        (RootSpec("buildroot", ("a\nBR2_X=y",)), "not the name of a Buildroot package"),
        (RootSpec("buildroot", buildroot="tests"), "not a Buildroot directory"),
    ],
)
def test_invalid_options_are_rejected(spec, expected_message):
    with pytest.raises(InputError, match=expected_message):
        rootfs.validate_spec(spec, X86_ARCHES)


def test_only_distributions_require_kernel_options():
    names_with_options = [
        name
        for name in (*rootfs.ROOTFS_NAMES, "a.cpio")
        if rootfs.get_kernel_options(RootSpec(name))
    ]
    assert names_with_options == ["debian", "buildroot"]


def test_only_debian_on_sparc64_is_unavailable():
    unavailable = [
        (name, arch.name)
        for name in rootfs.ROOTFS_NAMES
        for arch in parse_arches(["all", "arm"])
        if rootfs.explain_unavailable(RootSpec(name), arch)
    ]
    assert unavailable == [("debian", "sparc64")]
