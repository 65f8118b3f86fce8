"""The two kernels that a check compares, and the environment that boots them."""

from dataclasses import dataclass

from kxlab.build.kernel_build import KernelBuild
from kxlab.guest.plan import BootPlan
from kxlab.guest.session import LaunchFactory, create_qemu_launch
from kxlab.model.base import Side, Sides
from kxlab.rootfs import RootFilesystem


@dataclass(frozen=True)
class KernelPair:
    base: KernelBuild | None  # None if the patch fixes its build: patched is then checked alone
    patched: KernelBuild

    @property
    def reference(self) -> KernelBuild:
        """The kernel whose config decides how both sides boot."""
        return self.base or self.patched

    @property
    def both(self) -> Sides[KernelBuild] | None:
        return Sides(self.base, self.patched) if self.base else None

    def list_sides(self) -> list[tuple[Side, KernelBuild]]:
        return list(self.both.items()) if self.both else [("patched", self.patched)]


@dataclass(frozen=True)
class BootEnvironment:
    kernels: KernelPair
    root: RootFilesystem
    plan: BootPlan  # the smoke tests, as they run here; other plans are derived from it
    runner: LaunchFactory = create_qemu_launch
