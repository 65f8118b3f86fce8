"""The programs that a kernel gets whatever the patch is. Base's outcomes for them stay cached."""

from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path

from kxlab.build.kernel_build import KernelBuild
from kxlab.cache import Cache, compute_digest, compute_directory_digest
from kxlab.workloads import syscall_programs
from kxlab.workloads.syscall_programs.abi import load_abis
from kxlab.workloads.syscall_programs.descriptions import load_descriptions
from kxlab.workloads.syscall_programs.encoding import encode_program
from kxlab.workloads.syscall_programs.generator import (
    PROGRAMS_PER_WEIGHT,
    ProgramGenerator,
    list_enabled_groups,
)
from kxlab.workloads.syscall_programs.program import Program


class Corpus:
    def __init__(self, kernel: KernelBuild, store: Cache, seed: int = 0) -> None:
        self.seed, self._store = seed, store
        self.abis = load_abis(kernel.configuration.arch, store, kernel.config)
        self._groups = list_enabled_groups(kernel.config)
        self.key = compute_digest(_identify_generator(), self.abis, self._groups, seed)

    @cached_property
    def generator(self) -> ProgramGenerator:
        return ProgramGenerator(self.abis, self._groups)

    @cached_property
    def encoded_programs(self) -> dict[int, bytes]:
        def generate_programs() -> dict[int, bytes]:
            count = self.generator.total_weight * PROGRAMS_PER_WEIGHT
            return self.encode_programs(map(self.get_program, range(count)))

        return self._store.get_or_compute("programs", self.key, dict[int, bytes], generate_programs)

    def get_program(self, program_id: int) -> Program:
        return self.generator.generate_program(self.seed, program_id)

    def encode_programs(self, programs: Iterable[Program]) -> dict[int, bytes]:
        return {program.id: encode_program(program, self.abis) for program in programs}


@cache
def _identify_generator() -> str:
    directory = Path(syscall_programs.__file__).parent
    return compute_digest(compute_directory_digest(directory), load_descriptions().digest)
