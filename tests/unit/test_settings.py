import re
from pathlib import Path

import pytest

from kxlab.config.settings import MAX_BYTES, Settings, parse_settings
from kxlab.errors import InputError
from kxlab.model.policy import DEFAULT_BUDGETS, Budget, Metric
from kxlab.model.spec import TargetSpec

FULL_SETTINGS = """\
arch = ["x86", "ARM64"]
cc = "clang"
profile = ["lean", "lean+size"]
append = "mitigations=off nokaslr"
runner = "virtme-ng"
require_coverage = true

[budget]
bytes = "0.5 %"
bss = "4 KiB"
instructions = 2.5
function.schedule = 0

[budget.arch.aarch64]
image = "512"
function = { finish_task_switch = "10%" }

[[target]]
name = "board"
arch = "arm"
defconfig = "vendor/acme_defconfig"
fragments = ["kernel/configs/acme.config"]
boot = false
"""


def test_no_file_and_an_empty_one_give_the_defaults():
    assert parse_settings(None) == parse_settings(b"") == Settings(budgets=DEFAULT_BUDGETS)


@pytest.mark.parametrize(
    "data", [FULL_SETTINGS.encode(), FULL_SETTINGS.replace("\n", "\r\n").encode("utf-8-sig")]
)
def test_a_full_file(data):
    assert parse_settings(data) == Settings(
        arch=("x86", "ARM64"),
        cc=("clang",),
        profile=("lean", "lean+size"),
        append=("mitigations=off nokaslr",),
        runner="virtme-ng",
        require_coverage=True,
        budgets=(
            *DEFAULT_BUDGETS,
            Budget(Metric.BYTES, 0.5, percent=True),
            Budget(Metric.BSS, 4096),
            Budget(Metric.INSTRUCTIONS, 2.5),
            Budget(Metric.FUNCTION, 0, function="schedule"),
            Budget(Metric.IMAGE, 512, arch="aarch64"),
            Budget(Metric.FUNCTION, 10, True, "aarch64", "finish_task_switch"),
        ),
        targets=(
            TargetSpec(
                "arm",
                profile="defconfig",
                name="board",
                defconfig="vendor/acme_defconfig",
                fragments=("kernel/configs/acme.config",),
                boot=False,
            ),
        ),
    )


TARGET_TABLE = '[[target]]\nname = "a"\narch = "arm"\n'


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[budgets]", "Did you mean budget?"),
        ("require-coverage = true", "Did you mean require_coverage?"),
        ("[budget]\nper_cpu = 1", "Did you mean percpu?"),
        ("[budget.arch.arm]\nBytes = 1", "Did you mean bytes?"),
        ("[budget.arm64]\nbytes = 1", "unknown key 'budget.arm64'"),
        ("bytes = 1", "belongs under [budget]"),
        ('[budget]\nrunner = "qemu"', "belongs above the first table"),
        (TARGET_TABLE + "fragment = []", "Did you mean fragments?"),
        (
            'cc = ["gcc", 5]',
            "cc must be gcc, clang or llvm, with an optional version as in gcc-12, not 5",
        ),
        ('cc = "gcc\\n"', "gcc, clang or llvm"),
        ('arch = "\u00e4rm"', "ASCII letters"),
        ("skip = 2027-01-01", "skip must be a name"),
        ('accept.size-1 = " "', "accept.size-1 must be a reason, not ' '"),
        ("budget = 5", "must be a table"),
        *(
            (f"budget.bytes = {value}", "budget.bytes must be whole bytes or a percentage")
            for value in ("-1", "0.1", "true", "inf", "nan", '"4 K"', '"1,024"', '""', "[1]")
        ),
        ('budget.instructions = "4 KiB"', "must be a count"),
        ('budget.function."f.isra.0" = 1', "without a suffix"),
        ('require_coverage = "yes"', "true or false"),
        ('cc = "./tools/cc"', "gcc, clang or llvm"),
        ('rootfs = "/srv/root.cpio"', "built-in userland"),
        ('profile = "../x"', "profile names"),
        ('append = "a\\nb"', "on one line"),
        ('[target]\narch = "arm"', "[[target]]"),
        ('[[target]]\nname = "a"', "target[1].arch is missing"),
        ('[[target]]\narch = "arm"\nboot = false', "target[1].name is missing"),
        ('[[target]]\narch = "arm"\nname = "../a"', "target[1].name must be"),
        (TARGET_TABLE * 2, "two targets have the id arm-gcc-a"),
        *(
            (f'{TARGET_TABLE}defconfig = "{value}"', "a make target")
            for value in ("-fdefconfig", "CC=defconfig", "install", "../a_defconfig")
        ),
        *(
            (f'{TARGET_TABLE}fragments = "{value}"', "inside the tree")
            for value in ("/a.config", "../a", "a/../../b", "-a", ".git/config", "a b")
        ),
        ("arch = ", "not valid TOML"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("#" * (MAX_BYTES + 1), "larger than 256 KiB", id="huge"),
    ],
)
def test_errors_name_the_file_and_the_cause(text, expected_message):
    with pytest.raises(InputError) as exception_info:
        parse_settings(text.encode(), "main:kxlab.toml")
    assert str(exception_info.value).startswith("main:kxlab.toml")
    assert expected_message in exception_info.value.format_message()


def test_another_encoding_is_rejected():
    with pytest.raises(InputError, match="not UTF-8"):
        parse_settings(FULL_SETTINGS.encode("utf-16"))


def test_the_manuals_examples_parse():
    manual_path = Path(__file__).parents[2] / "docs/settings.md"
    examples = re.findall(r"```toml\n(.*?)```", manual_path.read_text(), re.DOTALL)
    assert examples
    assert all(parse_settings(example.encode()) != Settings() for example in examples)
