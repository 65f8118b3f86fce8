"""`--cc llvm` on the distribution's kernel."""

from kxlab.cache import Cache
from kxlab.context.host_resources import open_host_resources
from kxlab.model.spec import Fragment, TargetSpec
from kxlab.source.resolution import DISTRIBUTION_TARBALL, SourceOptions, resolve_sources

LLVM_BITCODE_MAGIC = b"BC\xc0\xde"


def test_lto_survives_and_an_object_compiles():
    spec = TargetSpec("arm64", "llvm", config=Fragment("lto", "CONFIG_LTO_CLANG_THIN=y"))
    with Cache() as cache, open_host_resources(cache) as host:
        options = SourceOptions(str(DISTRIBUTION_TARBALL))
        source = resolve_sources(options, host.source_store, host.clean_tree).sources.base
        configuration = host.create_build_configuration(spec, source)
        kernel = host.builder.build_kernel(configuration, source, print, ("kernel/range.o",))
        assert kernel.ok, kernel.metadata.build.log.text
        assert kernel.config["LD_IS_LLD"] == kernel.config["LTO_CLANG_THIN"] == "y"
        object_code = (kernel.output_directory / "kernel/range.o").read_bytes()
        assert object_code.startswith(LLVM_BITCODE_MAGIC)
