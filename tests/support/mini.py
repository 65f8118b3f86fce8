"""A miniature kernel tree that real make and the real cross compilers build quickly.

It implements what kxlab relies on in kbuild and Kconfig, and its kxlab.toml names one
build-and-size target, x86_64-gcc-mini. `format_settings` generates that file for other targets.
support/fake_qemu.py has a variant that boots.

    tree = mini.create_repository(tmp_path / "linux")      # or mini.write_tree, without git
    mini.edit_files(tree, {"kernel/core.c": mini.CORE_SOURCE + mini.define_array("more", 4096)})
    run = mini.run_change(tmp_path, "--tree", tree, "--base", "HEAD")
    assert (run.status, run.finding_kinds) == (1, {"x86_64": {"size"}})

kernel/, drivers/ and arch/NAME/ each have a Makefile that takes `obj-y +=`, `obj-m +=`,
`obj-$(CONFIG_X) +=`, subdirectories and rules. Kconfig supports `config`, `bool`, `tristate`,
`default`, `def_bool`, `depends on A && !B`, `select`, `choice` and `source`. The default size
budget is about 260 bytes.
"""

import difflib
import os
import re
import subprocess
import sys

from kxlab.config.architecture import list_arch_directories, load_arches
from kxlab.model.result import load_result
from kxlab.source.store import read_file
from support.kernels import CompletedRun

MAKEFILE = r"""VERSION = 6
PATCHLEVEL = 12
SUBLEVEL = 0
EXTRAVERSION = -mini

MAKEFLAGS += -rR
abs_srctree := $(realpath $(dir $(lastword $(MAKEFILE_LIST))))
srctree := $(abs_srctree)

ifneq ($(filter-out $(CURDIR),$(O)),)

$(MAKECMDGOALS): forward ; @:
forward:
	@test ! -e .config || { echo '*** The source tree is not clean' >&2; exit 1; }
	@ln -sfn $(srctree) $(O)/source; echo "*" > $(O)/.gitignore
	@for goal in $(filter %config,$(MAKECMDGOALS)); do \
		$(MAKE) -C $(O) -f $(srctree)/Makefile $$goal || exit; done
	@$(if $(filter-out %config,$(MAKECMDGOALS)),\
		$(MAKE) -C $(O) -f $(srctree)/Makefile $(filter-out %config,$(MAKECMDGOALS)))
.PHONY: forward $(MAKECMDGOALS)

else

ARCH ?= x86_64
SRCARCH := $(patsubst sparc64,sparc,$(patsubst i386,x86,$(patsubst x86_64,x86,$(ARCH))))
CC = $(CROSS_COMPILE)gcc
VPATH := $(srctree)
-include include/config/auto.conf

KBUILD_CFLAGS = -nostdinc -I$(srctree)/arch/$(SRCARCH)/include -I$(srctree)/include \
	-include include/generated/autoconf.h -ffreestanding -fno-pic -fno-stack-protector \
	-fno-asynchronous-unwind-tables $(if $(CONFIG_CC_OPTIMIZE_FOR_SIZE),-Os,-O2) -Wall \
	$(if $(findstring clang,$(CC)),--target=$(CROSS_COMPILE:-=)) $(if $(filter i386,$(ARCH)),-m32) \
	$(if $(CONFIG_DEBUG_INFO),-g) $(if $(W),-Wunused-parameter) $(KCFLAGS)

define descend
obj-y :=
obj-m :=
obj := $1
include $(srctree)/$1/Makefile
built-in := $$(built-in) $$(addprefix $1/,$$(filter-out %/,$$(obj-y)))
loadable := $$(loadable) $$(addprefix $1/,$$(filter-out %/,$$(obj-m)))
$$(foreach name,$$(filter %/,$$(obj-y) $$(obj-m)),$$(eval $$(call descend,$1/$$(name:/=))))
endef
$(foreach directory,kernel drivers arch/$(SRCARCH),$(eval $(call descend,$(directory))))

export srctree VPATH SRCARCH CC KBUILD_CFLAGS
include $(srctree)/scripts/Makefile.build

ifeq ($(filter %config mrproper,$(MAKECMDGOALS)),)
include/config/auto.conf: $(wildcard .config) ; $(if $<,$(kconfig) default $<)
endif

endif
"""

BUILD_RULES = r"""ifdef need-builtin
# As in kbuild, a make for single targets descends by directory, and compiles any file that it gets.
-include include/config/auto.conf
ifeq ($(obj),.)
subdir-ym := kernel drivers arch/$(SRCARCH)
else
include $(srctree)/$(obj)/Makefile
subdir-ym := $(patsubst %/,$(obj)/%,$(filter %/,$(obj-y) $(obj-m)))
real-search = $(foreach name,$(filter %.o,$1),$(or $($(name:.o=-y)),$(name)))
real-obj-y := $(addprefix $(obj)/,$(call real-search,$(obj-y)))
real-obj-m := $(addprefix $(obj)/,$(call real-search,$(obj-m)))
obj-m := $(addprefix $(obj)/,$(obj-m))
$(real-obj-m): KBUILD_CFLAGS += -DMODULE
endif
$(filter $(subdir-ym:=/%),$(MAKECMDGOALS)): $(subdir-ym) ; @:
$(subdir-ym):
	+$(if $(filter $@/%,$(MAKECMDGOALS)),@$(MAKE) -f $(srctree)/scripts/Makefile.build \
		obj=$@ $(filter $@/%,$(MAKECMDGOALS)))
.PHONY: $(subdir-ym)
else
$(loadable): KBUILD_CFLAGS += -DMODULE
endif

saved = $(@D)/.$(@F).cmd
differs = $(subst $(strip $1),,$(strip $2))$(subst $(strip $2),,$(strip $1))
stale = $(filter-out FORCE,$?)$(call differs,$(savedcmd_$@),$(cmd_$1))
if_changed = $(if $(call stale,$1),@set -e; mkdir -p $(@D); printf '  %-7s %s\n' $1 $@; \
	$(cmd_$1); echo 'savedcmd_$@ := $(cmd_$1)' > $(saved); $2,@:)

cmd_CC = $(CC) -Wp,-MMD,$(@D)/.$(@F).d $(KBUILD_CFLAGS) -c -o $@ $<
cmd_AR = rm -f $@; $(CROSS_COMPILE)ar cDPrST $@ $(built-in)
linker = $(CROSS_COMPILE)ld $(if $(filter i386,$(ARCH)),-m elf_i386)
cmd_LD = $(linker) -z noexecstack -e start_kernel -o $@ --whole-archive vmlinux.a
cmd_OBJCOPY = $(CROSS_COMPILE)objcopy -S vmlinux $@
fixdep = awk -v target=$@ -f $(srctree)/scripts/fixdep.awk $(@D)/.$(@F).d >> $(saved); \
	rm $(@D)/.$(@F).d

all: vmlinux
prepare: scripts/mod/empty.o
$(built-in) $(loadable): | prepare
%.o: %.c FORCE
	$(call if_changed,CC,$(fixdep))
	$(if $(C),@sparse $(CF) $(KBUILD_CFLAGS) $<)
vmlinux.a: $(built-in) FORCE
	$(call if_changed,AR)
vmlinux: vmlinux.a FORCE
	$(call if_changed,LD)

images := bzImage Image zImage image
$(images): %: arch/$(SRCARCH)/boot/%
$(addprefix arch/$(SRCARCH)/boot/,$(images)): vmlinux FORCE
	$(call if_changed,OBJCOPY)
dtbs: ; @:

modules: $(loadable:.o=.ko)
	@printf '%s\n' $(loadable) > modules.order
%.ko: %.o
	@echo '  LD [M]  $@'; echo $< > $*.mod; $(linker) -r -o $@ $<

kconfig = @sh $(srctree)/scripts/kconfig.sh $(srctree)
allnoconfig: ; $(kconfig) no $(or $(KCONFIG_ALLCONFIG),/dev/null)
allmodconfig: ; $(kconfig) module $(or $(KCONFIG_ALLCONFIG),/dev/null)
olddefconfig: ; $(kconfig) default .config
defconfig: ; $(kconfig) default /dev/null
%_defconfig: FORCE ; $(kconfig) default $(srctree)/arch/$(SRCARCH)/configs/$@

mrproper:
	@rm -rf .config include/config include/generated arch/*/include/generated arch/*/boot
	@rm -f vmlinux modules.order
	@find . -name .git -prune -o -type f \( -name '*.[oa]' -o -name '.*.cmd' \) -exec rm {} +

.PHONY: FORCE all prepare modules dtbs mrproper allnoconfig allmodconfig olddefconfig defconfig
.PHONY: $(images)
.DELETE_ON_ERROR:
outputs := $(built-in) $(loadable) scripts/mod/empty.o vmlinux.a vmlinux \
	$(addprefix arch/$(SRCARCH)/boot/,$(images))
-include $(wildcard $(foreach file,$(outputs),$(dir $(file)).$(notdir $(file)).cmd))
"""

FIXDEP_AWK = r"""{ for (i = 1; i <= NF; i++) if ($i != "\\" && $i !~ /:$/) inputs[count++] = $i }
END {
	printf "\nsource_%s := %s\n\ndeps_%s := \\\n", target, inputs[0], target
	for (i = 1; i < count; i++) printf "  %s \\\n", inputs[i]
	printf "\n%s: $(deps_%s)\n\n$(deps_%s):\n", target, target, target
}
"""

KCONFIG_SH = r"""set -e
test -e "$3" || { echo "*** Can't find default configuration \"$3\"!" >&2; exit 1; }
mkdir -p include/config include/generated
awk -v srctree="$1" -v mode="$2" -f "$1/scripts/kconfig.awk" "$3" > .config.new
mv .config.new .config
cp .config include/config/auto.conf
sed -n 's/=y$/=1/; s/=m$/_MODULE=1/; s/^\(CONFIG_[^=]*\)=/#define \1 /p' .config >.autoconf
cmp -s .autoconf include/generated/autoconf.h || cp .autoconf include/generated/autoconf.h
rm .autoconf
"""

KCONFIG_AWK = r"""function load(file,  line, fields, field_count, i) {
	while ((getline line < (srctree "/" file)) > 0) {
		field_count = split(line, fields)
		if (fields[1] == "source") {
			gsub(/"/, "", fields[2]); sub(/\$\(SRCARCH\)/, ENVIRON["SRCARCH"], fields[2])
			load(fields[2])
		}
		if (fields[1] == "config") { name = names[++count] = fields[2]; choice[name] = in_choice }
		if (fields[1] == "choice") in_choice = count + 1
		if (fields[1] == "endchoice") in_choice = 0
		if (fields[1] == "bool") highest[name] = "y"
		if (fields[1] == "tristate") highest[name] = "m"
		if (fields[1] == "default") preset[name] = fields[2]
		if (fields[1] == "def_bool") requested[name] = fields[2]
		if (fields[1] == "select") selectors[fields[2]] = selectors[fields[2]] " " name
		if (fields[1] == "depends")
			for (i = 3; i <= field_count; i += 2)
				dependencies[name] = dependencies[name] " " fields[i]
	}
}
function is_visible(name,  terms, i) {
	for (i = split(dependencies[name], terms); i; i--)
		if (terms[i] ~ /^!/ ? values[substr(terms[i], 2)] != "" : values[terms[i]] == "") return 0
	return 1
}
function compute_value(name,  value, terms, i) {
	value = mode == "no" ? "" : mode == "module" ? highest[name] : preset[name]
	if (name in requested) value = requested[name]
	if (choice[name]) value = name == selected[choice[name]] ? "y" : ""
	if (value == "n" || !is_visible(name)) value = ""
	for (i = split(selectors[name], terms); i; i--)
		if (values[terms[i]] != "" && value != "y")
			value = highest[name] == "m" ? values[terms[i]] : "y"
	return value
}
/^CONFIG_/ { pos = index($0, "="); requested[substr($0, 8, pos - 8)] = substr($0, pos + 1) }
/^# CONFIG_.* is not set/ { requested[substr($2, 8)] = "n" }
END {
	load("Kconfig")
	for (i = 1; i <= count; i++) {
		name = names[i]
		if (choice[name] == i || (name in requested && requested[name] == "y"))
			selected[choice[name]] = name
	}
	for (pass = 0; pass < 3; pass++)
		for (i = 1; i <= count; i++) values[names[i]] = compute_value(names[i])
	print "# Automatically generated file; DO NOT EDIT."
	for (i = 1; i <= count; i++) {
		name = names[i]
		if (values[name] != "") print "CONFIG_" name "=" values[name]
		else if (is_visible(name)) print "# CONFIG_" name " is not set"
		if (values[name] != "" && !is_visible(name))
			print "WARNING: unmet direct dependencies detected for " name | "cat >&2"
	}
}
"""

KCONFIG = """source "init/Kconfig"

config EXTRA
\tbool "A driver that the lean config leaves out"
\thelp
\t  Say N.

config EXTRA_DEBUG
\tbool "Its debugging aids"
\tdepends on EXTRA
"""

KERNEL_MAKEFILE = "obj-y += main.o core.o\n"

CORE_SOURCE = """#include <linux/sched.h>
#include <asm/switch.h>

/* Counts every switch. */
int switches;

int schedule(int next)
{
\tswitches += SLICE;
\treturn arch_switch(next);
}
"""

MAIN_SOURCE = """#include <linux/sched.h>

const char ballast[256 * 1024] = { 1 };

void start_kernel(void)
{
\tfor (;;)
\t\tschedule(SLICE);
}
"""


def format_settings(*arches, extra="", allmodconfig=False):
    """Return a kxlab.toml with a target "mini" per architecture. `extra` adds keys to each.

    Without `allmodconfig`, a run has no target that only compiles objects.
    """
    return ("" if allmodconfig else "allmodconfig = false\n") + "".join(
        f'[[target]]\nname = "mini"\narch = "{arch}"\nboot = false\n{extra}\n' for arch in arches
    )


def define_array(name, size, fill=1):
    """Return the C definition of a constant array of `size` bytes."""
    return f"const char {name}[{size}] = {{ {fill} }};\n"


def get_files():
    """Return the tree's file contents by path."""
    texts = (file.read_text() for file in list_arch_directories()[0].rglob("*.config"))
    options = sorted({name for text in texts for name in re.findall(r"CONFIG_(\w+)", text)})
    tree = {
        "Makefile": MAKEFILE,
        "Kconfig": KCONFIG,
        "README": "A miniature kernel.\n",
        "kxlab.toml": format_settings("x86_64"),
        ".gitignore": "*.[oa]\n.*.cmd\n/.config\n/vmlinux\ngenerated/\n/include/config/\nboot/\n",
        "Documentation/sched.rst": "The scheduler\n=============\n",
        "init/Kconfig": "".join(f'config {name}\n\tbool "{name}"\n\n' for name in options),
        "scripts/Makefile.build": BUILD_RULES,
        "scripts/fixdep.awk": FIXDEP_AWK,
        "scripts/kconfig.sh": KCONFIG_SH,
        "scripts/kconfig.awk": KCONFIG_AWK,
        "scripts/mod/empty.c": "/* Its command line is that of all kernel code. */\n",
        "include/linux/module.h": "#define EXPORT_SYMBOL(name)\n",
        "include/linux/sched.h": "#define SLICE 3\n\nint schedule(int next);\n",
        "kernel/Makefile": KERNEL_MAKEFILE,
        "kernel/main.c": MAIN_SOURCE,
        "kernel/core.c": CORE_SOURCE,
        "drivers/Makefile": "obj-$(CONFIG_EXTRA) += extra.o\n",
        "drivers/extra.c": define_array("extra", 2048),
    }
    for arch in load_arches().values():
        arch_directory = f"arch/{arch.kernel.source}"
        tree[f"{arch_directory}/Makefile"] = "obj-y += switch.o\n"
        tree[f"{arch_directory}/switch.c"] = "int arch_switch(int next)\n{\n\treturn next + 1;\n}\n"
        tree[f"{arch_directory}/include/asm/switch.h"] = "int arch_switch(int next);\n"
        for name in {"acme_defconfig", arch.kernel.defconfig}:
            tree[f"{arch_directory}/configs/{name}"] = "CONFIG_SMP=y\n"
    return tree


def edit_files(directory, changes):
    """Write `changes`, which maps paths to text or bytes, in `directory`. None deletes a file."""
    for path, content in changes.items():
        file = directory / path
        file.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            file.unlink()
        else:
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def write_tree(directory, changes=None):
    return edit_files(directory, get_files() | (changes or {}))


def run_git(directory, *arguments):
    identity_options = ["-c", "user.name=kxlab tests", "-c", "user.email=tests@example.org"]
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", *identity_options, *map(str, arguments)]
    return subprocess.check_output(command, cwd=directory, env=env, text=True).strip()


def commit_changes(directory, changes=None, subject="Change the kernel"):
    """Commit `changes` and all other modifications in the work tree. Return the commit id."""
    edit_files(directory, changes or {})
    run_git(directory, "add", "-A")
    run_git(directory, "commit", "-q", "--allow-empty", "-m", subject)
    return run_git(directory, "rev-parse", "HEAD")


def create_repository(directory, changes=None):
    """Create a repository with the tree and `changes` as one commit on main."""
    run_git(write_tree(directory, changes), "init", "-q", "-b", "main")
    commit_changes(directory, subject="Start the kernel")
    return directory


def write_patch(file, changes, before=None):
    """Write a diff to `file` that applies `changes` on top of the changes in `before`."""
    tree, lines = get_files() | (before or {}), []
    for path, new in changes.items():
        old = tree.get(path)
        names = "/dev/null" if old is None else f"a/{path}", f"b/{path}" if new else "/dev/null"
        texts = ((text or "").splitlines(keepends=True) for text in (old, new))
        lines += difflib.unified_diff(*texts, *names)
    file.write_text("".join(lines))
    return file


def build_command(*arguments):
    return [sys.executable, "-m", "kxlab", *map(str, arguments)]


def build_environment(directory, extra=None):
    """Return os.environ without KXLAB_* variables, with the cache in `directory`, plus `extra`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("KXLAB_")}
    return inherited | {"KXLAB_CACHE": str(directory / "cache")} | (extra or {})


def run_kxlab(directory, *arguments, env=None, cwd=None):
    """Run kxlab with `arguments`, with its cache in `directory`/cache."""
    env = build_environment(directory, env)
    completed = subprocess.run(
        build_command(*arguments), cwd=cwd or directory, env=env, capture_output=True, text=True
    )
    print(completed.stderr, completed.stdout)
    return completed


def run_change(directory, *options, env=None, cwd=None):
    """Run `kxlab run` with its output in `directory`/out, and return a CompletedRun."""
    output_directory = directory / "out"
    completed = run_kxlab(directory, "run", *options, "--out", output_directory, env=env, cwd=cwd)
    result = load_result(output_directory) if (output_directory / "result.json").exists() else None
    return CompletedRun(
        completed.returncode, completed.stdout, completed.stderr, output_directory, result
    )


def snapshot_directory(directory):
    """Return the mode, timestamps and content of each path in `directory`, including .git."""
    return {
        path: (info.st_mode, info.st_mtime_ns, info.st_ctime_ns, read_file(path))
        for path in (directory, *directory.rglob("*"))
        for info in [path.lstat()]
    }


def create_build_hook(*commands):
    """Return changes that make the build run the shell `commands` before linking."""
    lines = "".join(f"\t@{line.replace('$', '$$')}\n" for line in commands)
    return {"kernel/Makefile": f"{KERNEL_MAKEFILE}vmlinux.a: | hook\nhook:\n{lines}"}
