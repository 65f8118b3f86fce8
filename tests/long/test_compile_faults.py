"""A real fault of each kind that `compile` finds, and the replay command of its finding."""

import os
import re
import subprocess

import pytest

from faults import catalogue
from support import kernels

DRIVER = "drivers/hwmon/lm77.c"
PROBE_ANCHOR = "\tmutex_init(&data->update_lock);\n"
PROBE_SIGNATURE = "static int lm77_probe(struct i2c_client *client)\n"


def insert_in_probe(code):
    return kernels.insert_before(PROBE_ANCHOR, code, DRIVER)


def insert_before_probe(code):
    return kernels.insert_before(PROBE_SIGNATURE, code, DRIVER)


# The edits, a target that must have the finding, and a pattern for its message.
FAULTS = {
    "64-bit division": (
        [insert_in_probe("\tdata->last_updated = get_jiffies_64() % client->addr;\n")],
        "i386-gcc-objects",
        "__umoddi3",
    ),
    "format on 32 bits": (
        [insert_in_probe('\tdev_info(dev, "%lu bytes\\n", sizeof(*data));\n')],
        "arm-gcc-objects",
        "format '%lu' expects",
    ),
    "frame size": (
        [
            insert_before_probe(
                "static noinline void lm77_dump(struct i2c_client *client)\n{\n"
                "\tchar text[1400];\n\n"
                "\ti2c_master_recv(client, text, sizeof(text));\n}\n\n"
            ),
            insert_in_probe("\tlm77_dump(client);\n"),
        ],
        "i386-gcc-objects",
        "frame size of",
    ),
    "clang alone": (
        [insert_in_probe("\tif ((client->addr == 2))\n\t\treturn -ENODEV;\n")],
        "arm64-clang-objects",
        "extraneous parentheses",
    ),
    "sparse": (
        [insert_in_probe("\tdata->last_updated = cpu_to_be32(client->addr);\n")],
        "x86_64-gcc-objects",
        "different base types",
    ),
    "SMP off": (
        [insert_in_probe("\tdata->last_updated = current->wake_cpu;\n")],
        "x86_64-gcc-objects",
        "no member named 'wake_cpu'",
    ),
    "the other side of an #if": (
        [insert_in_probe("#if defined(CONFIG_PM) && !defined(CONFIG_PM_SLEEP)\n\tpm();\n#endif\n")],
        "x86_64-gcc-objects",
        "implicit declaration of function 'pm'",
    ),
    "big-endian alone": (
        [insert_in_probe("#ifdef __BIG_ENDIAN\n\tswap_bytes();\n#endif\n")],
        "sparc64-gcc-objects",
        "implicit declaration of function 'swap_bytes'",
    ),
    "section mismatch": (
        [(DRIVER, PROBE_SIGNATURE, PROBE_SIGNATURE.replace("int ", "int __init "))],
        "x86_64-gcc-objects",
        "section mismatch in reference",
    ),
    "unmet select": (
        [
            kernels.insert_before(
                "\thelp\n\t  If you say yes here you get support for National Semiconductor LM77\n",
                "\tselect LEDS_TRIGGER_TIMER\n",
                "drivers/hwmon/Kconfig",
            )
        ],
        "x86_64-gcc-objects",
        "unmet direct dependencies detected for LEDS_TRIGGER_TIMER",
    ),
    "user of a header": (
        [
            (path, "void crc8_populate_lsb(u8 table", "void crc8_populate_lsb(int bits, u8 table")
            for path in ("include/linux/crc8.h", "lib/crc8.c")
        ],
        "x86_64-gcc-objects",
        "aw88395_lib.c.*too few arguments",
    ),
    "header in module code": (
        [catalogue.HEADER_BREAKS_MODULES],
        "x86_64-gcc-objects",
        "cpu_tlbstate_shared",
    ),
}


def run_replay(command, directory):
    """Return the output of `command`, with hard links in place of its copy of the whole tree."""
    command = command.replace("cp -a ", "cp -al --remove-destination ")
    env = os.environ | {"TMPDIR": str(directory), "LANG": "C", "LC_CTYPE": "C"}
    return subprocess.run(
        ["sh", "-c", command], env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_and_replayed(tmp_path, name):
    edits, target_id, pattern = FAULTS[name]
    arch, cc, _ = target_id.split("-")
    options = ["--check", "compile", "--arch", arch, "--cc", cc]
    run = kernels.run_with_edits(tmp_path, *edits, options=options)
    assert run.status == 1
    [target] = [target for target in run.result.targets if target.id == target_id]
    finding = next(each for each in target.findings if re.search(pattern, each.message))
    assert re.search(pattern, run_replay(finding.log.replay, tmp_path))


def test_a_good_driver_patch_passes_without_a_kernel_build(tmp_path):
    edit = insert_in_probe('\tdev_info(dev, "%zu bytes\\n", sizeof(*data));\n')
    run = kernels.run_with_edits(tmp_path, edit, compile_objects=True)
    assert (run.status, run.result.hunks_built) == (0, 1)
    assert {target.verdict for target in run.kernel_targets} == {"unaffected"}
    assert not any(target.advisories for target in run.result.targets)
