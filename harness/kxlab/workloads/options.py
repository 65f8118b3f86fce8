"""The part of a request that every target gets, with files read and defaults filled in."""

import os
from typing import Literal

from kxlab.config.architecture import Arch
from kxlab.errors import InputError
from kxlab.model.base import Record
from kxlab.model.measures import CacheGeometry
from kxlab.model.spec import Benchmark
from kxlab.rootfs import RootSpec

Accel = Literal["auto", "kvm", "tcg"]

VIRTME = "virtme-ng"
IDLE_TIMEOUT_VARIABLE = "KXLAB_TEST_PATIENCE"


class JobOptions(Record, frozen=True, kw_only=True):
    append: str = ""
    root: RootSpec = RootSpec()
    runner: str = "qemu"
    accel: Accel = "auto"
    tests: dict[str, bytes] = {}  # by file name
    kselftests: tuple[str, ...] = ()
    kunit: tuple[str, ...] = ()
    benches: tuple[Benchmark, ...] = ()
    icache: CacheGeometry = CacheGeometry()
    sandboxed: bool = True
    quick: bool = False

    @property
    def has_tests(self) -> bool:
        return bool(self.tests or self.kselftests or self.kunit)

    def uses_virtme(self, arch: Arch) -> bool:
        return self.runner == VIRTME and bool(arch.userland.virtme)


def get_idle_timeout() -> int:
    """Seconds without output after which a user's test has hung."""
    return read_timeout_variable(IDLE_TIMEOUT_VARIABLE, 60)


def read_timeout_variable(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not (text.isdecimal() and len(text) < 7 and int(text)):
        raise InputError(f"{variable} must be a whole number of seconds, not {text!r}")
    return int(text)
