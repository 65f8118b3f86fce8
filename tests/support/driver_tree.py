"""The miniature tree plus a few drivers that only allmodconfig or a minimal config builds."""

from support import mini

WIDGET, GADGET, CARD = "drivers/widget.c", "drivers/gadget.c", "drivers/net/card.c"
HEADER = "include/linux/widget.h"
SYNTAX_ERROR = "int broken = ;\n"

_MODULE_HEADER = """#define EXPORT_SYMBOL(name) asm(".section .export_symbol, \\"a\\"; " \\
\t"__export_symbol_" #name ": .asciz \\"\\"; .asciz \\"\\"; .long " #name "; .previous")
#define MODULE_LICENSE(name) \\
\tstatic const char license[] __attribute__((used, section(".modinfo"))) = "license=" name
"""

_WIDGET_HEADER = """#ifndef _LINUX_WIDGET_H
#define _LINUX_WIDGET_H

#define WIDGET_COUNT 4

#ifdef __CHECKER__
#define __user __attribute__((noderef, address_space(__user)))
#else
#define __user
#endif

#ifdef CONFIG_SMP
static inline int count_cpus(void) { return 2; }
#endif

int probe_widget(int index);
int probe_gadget(void);
int probe_card(void);

#endif
"""


def format_driver(function, body):
    """Return the source of a module with one function."""
    includes = "#include <linux/module.h>\n#include <linux/widget.h>\n"
    return f'{includes}\nMODULE_LICENSE("GPL");\n\nint {function}\n{{\n\treturn {body};\n}}\n'


def define_option(name, *attributes, value_type="tristate"):
    lines = (f'{value_type} "{name}"', *attributes)
    return f"\nconfig {name}\n" + "".join(f"\t{line}\n" for line in lines)


FILES = {
    "kxlab.toml": "\n",
    "Kconfig": mini.KCONFIG + '\nsource "drivers/Kconfig"\nsource "arch/$(SRCARCH)/Kconfig"\n',
    "arch/x86/Kconfig": "config X86\n\tdef_bool y\n",
    "arch/arm64/Kconfig": "config ARM64\n\tdef_bool y\n",
    "include/linux/module.h": _MODULE_HEADER,
    HEADER: _WIDGET_HEADER,
    "drivers/Kconfig": define_option("WIDGET")
    + define_option("GADGET", "depends on SMP")
    + define_option("CARD")
    + '\nchoice\n\tprompt "Mode"\n'
    + define_option("MODE_FAST", value_type="bool")
    + define_option("MODE_SLOW", value_type="bool")
    + "endchoice\n",
    "drivers/Makefile": "obj-$(CONFIG_WIDGET) += widget.o\n"
    "obj-$(CONFIG_GADGET) += gadget.o\n"
    "obj-y += net/\n",
    "drivers/net/Makefile": "obj-$(CONFIG_CARD) += card.o\n",
    # Sources of generators, for the tests that add a rule.
    "drivers/generate.c": '#include <stdio.h>\nint main(void) { puts("#define TABLE_SIZE 1"); }\n',
    "drivers/generate.sh": "echo '#define TABLE_SIZE 1'\n",
    "drivers/sizes.h": "#define TABLE_SIZE 1\n",
    WIDGET: format_driver("probe_widget(int index)", "index + 1"),
    GADGET: format_driver("probe_gadget(void)", "count_cpus()"),
    CARD: format_driver("probe_card(void)", "({ (void)WIDGET_COUNT; 0; })"),
}


def append_text(path, text):
    """Return the change that appends `text` to the file `path` of FILES."""
    return {path: FILES[path] + text}


def replace_text(path, old, new):
    assert old in FILES[path]
    return {path: FILES[path].replace(old, new)}


def list_findings(result, name="findings"):
    """Return the list `name` of the run and of all its targets, with one item for each key."""
    owners = [*result.targets, result] if hasattr(result, name) else result.targets
    return list({item.key: item for owner in owners for item in getattr(owner, name)}.values())


def list_failed_targets(result):
    return [target.id for target in result.targets if target.verdict == "fail"]
