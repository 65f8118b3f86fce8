"""Evaluation of console logs captured on real hardware."""

import re

import msgspec
import pytest

from kxlab.analysis.timing_statistics import get_boot_side
from kxlab.errors import InputError
from kxlab.model.base import Sides
from kxlab.model.timing import Platform, TimingVerdict
from kxlab.workflows import timing_bundle
from support.timings import create_timing_facts, create_timing_sample

KERNELS = Sides("0000aaaa", "0000bbbb")
OTHER_SYSTEM_LOG = (
    "[    0.000000] Linux version 6.1\n[    0.500000] WARNING: CPU: 0 at a.c:1\nlogin:\n"
)


def create_boot_log(boot_number, clock="tsc", **overrides):
    """The log of one boot. Patched is 10% faster."""
    side = get_boot_side(boot_number)
    identity = {"machine": "Xeon", "kernel": getattr(KERNELS, side), "bundle": "b1"}
    steps = {
        "identify": create_timing_facts("boot", **identity | {"number": boot_number} | overrides),
        "switch": create_timing_sample(
            {"base": 800, "patched": 720}[side] + boot_number / 8, clock=clock
        ),
    }
    lines = ["KTAP version 1", "1..2"]
    for index, (name, facts) in enumerate(steps.items(), 1):
        lines += [
            f"# run {name}",
            *(f"# > kxlab-fact {key} {value}" for key, value in facts.items()),
        ]
        lines += [f"ok {index} {name}"]
    ktap_log = "".join(f"[    1.000000] ktap: {line}\n" for line in [*lines, "# end tainted=0"])
    return f"[    0.000000] Linux version 6.12\n{ktap_log}"


def create_boot_logs(boot_numbers=range(1, 9), **overrides):
    return "".join(create_boot_log(number, **overrides) for number in boot_numbers)


@pytest.fixture
def evaluate_logs(tmp_path):
    def evaluate_logs(*logs, kernels=KERNELS):
        manifest = timing_bundle.BundleManifest(
            "b1", "x86_64", ("switch",), ("identify", "switch"), kernels, 12
        )
        (tmp_path / "bundle.json").write_bytes(msgspec.json.encode(manifest))
        (tmp_path / "logs").mkdir(exist_ok=True)
        for index, log in enumerate(logs):
            data = log if isinstance(log, bytes) else log.encode()
            (tmp_path / "logs" / f"{index}.log").write_bytes(data)
        return timing_bundle.evaluate_logs(tmp_path)["switch"]

    return evaluate_logs


def test_a_valid_log_gives_a_verdict(evaluate_logs):
    timing = evaluate_logs(create_boot_logs())
    assert (timing.verdict, timing.platform, timing.notes) == (
        TimingVerdict.FASTER,
        Platform.HARDWARE,
        (),
    )
    assert timing.time.samples.base == (800.125, 800.5, 800.625, 801)
    assert timing.time.change == pytest.approx(-10, abs=0.01)


LOG_TRANSFORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "doubled cr": lambda text: text.replace("\n", "\r\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "blank lines": lambda text: text.replace("\n", "\n\n"),
    "padded": lambda text: text.replace("\n", "   \n"),
    "no last newline": str.rstrip,
    "minicom": lambda text: re.sub(r"(?m)^", "[2026-01-02 10:00:00.123] ", text),
    "console server": lambda text: re.sub(r"(?m)^", "Jan  2 10:00:00 rack4: ", text),
    "colours": lambda text: text.replace("ktap: ", "\x1b[0;33mktap: \x1b[0m"),
    "line noise": lambda text: text.encode().replace(b"[    0.0", b"\xff\xfe\0\x80[    0.0"),
    "utf-16": lambda text: text.encode("utf-16"),
    "reboots between": lambda text: text.replace("tainted=0\n", "tainted=0\n" + OTHER_SYSTEM_LOG),
}


@pytest.mark.parametrize("transform_name", LOG_TRANSFORMS)
def test_log_formatting_does_not_affect_the_result(evaluate_logs, transform_name):
    assert evaluate_logs(LOG_TRANSFORMS[transform_name](create_boot_logs())) == evaluate_logs(
        create_boot_logs()
    )


def test_a_file_for_each_boot_in_any_order(evaluate_logs):
    assert evaluate_logs(create_boot_logs()) == evaluate_logs(
        *(create_boot_log(number) for number in (8, 1, 3, 2, 7, 5, 6, 4))
    )


def test_a_duplicate_log_adds_no_samples(evaluate_logs):
    timing = evaluate_logs(create_boot_logs(), create_boot_logs())
    assert timing.boots == 4
    assert "a copy of another" in timing.notes[0]


@pytest.mark.parametrize(
    "corrupt_log",
    [
        lambda text: text.replace("801.0", "81.0"),
        lambda text: text.replace("timed.switch.time 80", "timed.switch.time 80\n"),
        lambda text: text.replace("ok 1 identify", "ok 1 idntify"),
        lambda text: text[:-40] + "\n" + OTHER_SYSTEM_LOG,
    ],
)
def test_a_corrupt_boot_is_excluded_and_reported(evaluate_logs, corrupt_log):
    timing = evaluate_logs(create_boot_logs(range(1, 8)) + corrupt_log(create_boot_log(8)))
    assert (timing.boots, timing.verdict) == (3, TimingVerdict.FASTER)
    assert "Left out boot 8" in timing.notes[0]
    assert "the other side has fewer" in timing.notes[1]


def test_the_kernel_id_determines_the_side(evaluate_logs):
    timing = evaluate_logs(create_boot_logs(number=0))
    assert timing.verdict is TimingVerdict.FASTER
    assert "nothing shows that the sides alternated" in timing.notes[0]


def test_identical_kernels_are_distinguished_by_boot_number(evaluate_logs):
    identical_kernels = Sides(KERNELS.base, KERNELS.base)
    assert (
        evaluate_logs(
            create_boot_logs(kernel=KERNELS.base), kernels=identical_kernels
        ).time.samples.patched[0]
        == 720.25
    )
    with pytest.raises(InputError, match="either side"):
        evaluate_logs(create_boot_logs(kernel=KERNELS.base, number=0), kernels=identical_kernels)


def test_a_bundle_that_ran_under_qemu_gives_no_result(evaluate_logs):
    assert (
        evaluate_logs(create_boot_logs(machine="QEMU Virtual CPU version 2.5+")).verdict
        is TimingVerdict.NO_RESULT
    )


PANIC_LOG = (
    create_boot_log(2).partition("[    1.000000] ktap: ok 2")[0]
    + "[    2.000000] Kernel panic - bad\n"
)

INVALID_LOGS = {
    "another bundle: b2, not b1": [create_boot_logs(bundle="b2")],
    "not in this bundle": [create_boot_logs() + create_boot_log(9, kernel="12345678")],
    "no whole boot of patched": [create_boot_logs([1, 4, 5, 8])],
    "no whole boot of base or patched": [OTHER_SYSTEM_LOG],
    "only 3 of base's boots and 2 of patched's": [create_boot_logs(range(1, 6))],
    "different machines: EPYC; Xeon": [
        create_boot_logs(range(1, 5)),
        create_boot_logs(range(5, 9), machine="EPYC"),
    ],
    r"\(patched\) failed: Kernel panic": [create_boot_logs() + PANIC_LOG],
    "failed: the kernel is tainted": [create_boot_logs().replace("tainted=0", "tainted=512")],
    "failed: switch": [create_boot_logs().replace("ok 2 switch", "not ok 2 switch # exit 1")],
    "holds no log": [],
}


@pytest.mark.parametrize("message", INVALID_LOGS)
def test_invalid_logs_are_rejected(evaluate_logs, message):
    with pytest.raises(InputError, match=message):
        evaluate_logs(*INVALID_LOGS[message])


def test_a_log_over_the_size_limit_is_rejected(evaluate_logs, monkeypatch):
    monkeypatch.setattr(timing_bundle, "MAX_LOG_BYTES", 100)
    with pytest.raises(InputError, match="is larger than"):
        evaluate_logs(create_boot_logs())


def test_a_directory_without_a_manifest_is_rejected(tmp_path):
    with pytest.raises(InputError, match="not a bundle"):
        timing_bundle.evaluate_logs(tmp_path)


def test_export_overwrites_nothing(tmp_path):
    timing_bundle.validate_bundle_directory(tmp_path)
    (tmp_path / "mine").touch()
    with pytest.raises(InputError, match="already exists"):
        timing_bundle.validate_bundle_directory(tmp_path)


@pytest.mark.parametrize("clock", ["jiffies", "refined-jiffies"])
def test_a_boot_that_timed_with_the_timer_tick_is_refused(evaluate_logs, clock):
    with pytest.raises(InputError, match=f"the clock source was {clock}"):
        evaluate_logs(create_boot_logs(range(1, 8)), create_boot_log(8, clock=clock))
