from functools import cache

import pytest

from kxlab.cache import Cache
from kxlab.config.architecture import get_arch
from kxlab.workloads.syscall_programs.abi import load_abis
from kxlab.workloads.syscall_programs.descriptions import load_descriptions
from kxlab.workloads.syscall_programs.generator import ProgramGenerator


@pytest.fixture(scope="session")
def get_generator(tmp_path_factory):
    """A function from an architecture's name to its generator, with every group and ABI."""
    with Cache(tmp_path_factory.mktemp("abis")) as store:

        @cache
        def create_generator(arch_name):
            abis = load_abis(get_arch(arch_name), store, {"COMPAT": "y"})
            return ProgramGenerator(abis, range(len(load_descriptions().groups)))

        yield create_generator
