import hashlib

from kxlab.rootfs.cpio import pack_executables

# Digest of `cpio -o -H newc -R 0:0 --reproducible` output for the test's files, with mtime 0.
GNU_CPIO_SHA256 = "ecdfde3b095a4d9f8a3117e3488332b6ee3b7f9d0e0607f737e289da45e7c4ed"


def test_pack_executables_writes_the_same_bytes_as_gnu_cpio():
    files = {f"kxlab/tests/{size}": b"x" * size for size in range(12)}
    files |= {"kxlab/init": bytes(range(256)) * 9, "kxlab/tests-\u00e4/a/b c": b"#!/bin/sh"}
    assert hashlib.sha256(pack_executables(files)).hexdigest() == GNU_CPIO_SHA256
