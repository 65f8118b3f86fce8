"""A stand-in for ObjectCompiler that builds a few small files with the host's gcc.

A tree is a dict of texts. Its Makefiles have lines such as `obj-$(CONFIG_X) += a.o` and
`a-y += b.o`, and every C file gets the macros of PRELUDE.
"""

import re
import subprocess
from posixpath import dirname
from types import SimpleNamespace

from kxlab.build.object_compiler.compiler import CompiledObject, ObjectRecord
from kxlab.build.object_compiler.listing import DirectoryListing, KbuildObject, get_source_stem
from kxlab.cache import compute_digest
from kxlab.checks.compile.link import LinkInputs
from kxlab.config.architecture import get_arch
from kxlab.model.base import Sides
from kxlab.source.hunks import diff_sources
from kxlab.source.store import REGULAR, File

PRELUDE = r"""
#define __init __attribute__((section(".init.text")))
#define __exit __attribute__((section(".exit.text")))
#define __weak __attribute__((weak))
#define EXPORT(symbol, license, namespace) asm(".section .export_symbol, \"a\"; " \
    "__export_symbol_" #symbol ": .asciz \"" license "\"; .asciz \"" namespace "\"; " \
    ".long " #symbol "; .previous")
#define EXPORT_SYMBOL(symbol) EXPORT(symbol, "", "")
#define EXPORT_SYMBOL_GPL(symbol) EXPORT(symbol, "GPL", "")
#define EXPORT_SYMBOL_NS(symbol, namespace) EXPORT(symbol, "", #namespace)
#define EXPORT_SYMBOL_GPL_FOR_MODULES(symbol, modules) EXPORT(symbol, "GPL", "module:" modules)
#define EXPORT_TRACEPOINT_SYMBOL(event) EXPORT_SYMBOL(__tracepoint_##event)
#define MODULE_INFO(tag, value) \
    static const char modinfo_##tag[] __attribute__((used, section(".modinfo"))) = #tag "=" value
#define MODULE_LICENSE(value) MODULE_INFO(license, value)
#define MODULE_IMPORT_NS(namespace) MODULE_INFO(import_ns, #namespace)
"""


class FakeCompiler:
    def __init__(self, source_store, source, config, directory, arch):
        self.builder = SimpleNamespace(source_store=source_store)
        configuration = SimpleNamespace(toolchain=SimpleNamespace(addr2line="addr2line"))
        self.prepared = SimpleNamespace(
            record=SimpleNamespace(ok=True), configuration=configuration
        )
        self.source, self.config, self.arch = source, config, get_arch(arch)
        self.output_directory = directory / compute_digest(source.id, config, arch)
        self.compiled_paths = []

    def read_file(self, path):
        return self.builder.source_store.read_text(self.source, path)

    def list_directories(self, directories):
        return {name: DirectoryListing(tuple(self._list_objects(name))) for name in directories}

    def find_objects(self, paths):
        objects = {
            path: [
                each
                for each in self._list_objects(dirname(path))
                if each.source_stem == get_source_stem(path)
            ]
            for path in paths
            if not path.startswith("arch/") or path.startswith("arch/x86/")
        }
        return {path: each for path, each in objects.items() if each}

    def compile_objects(self, objects):
        return [self._compile_object(each) for each in objects]

    def _list_objects(self, directory):
        text = re.sub(
            r"\$\(CONFIG_(\w+)\)",
            lambda match: self.config.get(match[1], "n"),
            self.read_file(f"{directory}/Makefile"),
        )
        lists = {}
        for variable, operands in re.findall(r"(\S+) \+= (.*)", text):
            lists.setdefault(variable, []).extend(re.findall(r"(\S+)\.o", operands))
        for variable in ("obj-y", "obj-m"):
            for name in lists.get(variable, ()):
                module = f"{directory}/{name}.o" if variable == "obj-m" else ""
                for member in lists.get(f"{name}-y", [name]):
                    yield KbuildObject(f"{directory}/{member}.o", directory, module)

    def _compile_object(self, kbuild_object):
        self.compiled_paths.append(kbuild_object.path)
        file = self.output_directory / kbuild_object.path
        file.parent.mkdir(parents=True, exist_ok=True)
        prelude = self.output_directory / "prelude.h"
        prelude.write_text(PRELUDE)
        path = f"{kbuild_object.source_stem}.S"
        options = []
        if not self.read_file(path):
            path, options = f"{kbuild_object.source_stem}.c", ["-include", prelude]
        options += ["-g1"]
        options += ["-m32"] if self.arch.name == "i386" else []
        options += [f"-DCONFIG_{name}" for name, value in self.config.items() if value == "y"]
        completed = subprocess.run(
            ["gcc", "-c", "-O1", "-fno-pic", "-fno-stack-protector", *options, path, "-o", file],
            cwd=self.builder.source_store.get_view(self.source),
            capture_output=True,
            text=True,
        )
        record = ObjectRecord(completed.returncode == 0, completed.stderr)
        return CompiledObject(kbuild_object, record, file)


def create_link_inputs(
    source_store, directory, files, changes, config, *, base_config=None, arch="i386", also=()
):
    """The inputs for the files in `changes` and in `also`. In `changes`, None deletes a file."""
    base = source_store.import_files(
        files, lambda paths: [File(REGULAR, files[path].encode()) for path in paths]
    )
    patched = source_store.derive_source(
        base, {path: text and File(REGULAR, text.encode()) for path, text in changes.items()}
    )
    all_options = re.findall(r"\(CONFIG_(\w+)\)", "".join(files.values()))
    reference_config = dict.fromkeys(all_options, "m") | {"FEATURE": "y"}
    compilers = Sides(
        FakeCompiler(source_store, base, base_config or config, directory, arch),
        FakeCompiler(source_store, patched, config, directory, arch),
    )

    def compile_files(compiler):
        objects = compiler.find_objects([*changes, *also]).values()
        compiled_objects = compiler.compile_objects([each for group in objects for each in group])
        compiler.compiled_paths.clear()
        return compiled_objects

    return LinkInputs(
        compilers,
        Sides(compile_files(compilers.base), compile_files(compilers.patched)),
        FakeCompiler(source_store, patched, reference_config, directory, arch),
        any(path.endswith(("Makefile", "Kconfig")) for path in changes),
        diff_sources(base, patched, source_store),
    )
