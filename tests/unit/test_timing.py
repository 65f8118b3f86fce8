"""The timing verdict on simulated samples, and its report."""

import math
import os
import random
import subprocess
import sys

import pytest
from scipy import stats

from kxlab.analysis import timing_statistics
from kxlab.errors import HostError, InputError
from kxlab.guest import pinning
from kxlab.model.base import Sides
from kxlab.model.timing import DEFAULT_BOOTS, Platform, TimingVerdict
from kxlab.report import plain
from kxlab.report import timing as report
from support.timings import create_timing_facts, create_timing_sample

TRIAL_COUNT = 2000

NOISE_MODELS = {
    "normal": lambda rng, boot_number: rng.gauss(0, 0.01),
    "skewed": lambda rng, boot_number: rng.expovariate(100),
    "outliers": lambda rng, boot_number: rng.gauss(0, 0.01) + 0.2 * (rng.random() < 0.05),
    "warming up": lambda rng, boot_number: rng.gauss(0, 0.01) + 0.005 * boot_number,
    "second of a pair": lambda rng, boot_number: rng.gauss(0, 0.01) + 0.02 * (boot_number % 2),
}


def simulate_estimate(rng, change, noise="normal", boots=DEFAULT_BOOTS):
    times = {"base": [], "patched": []}
    for boot_number in range(1, 2 * boots + 1):
        side = timing_statistics.get_boot_side(boot_number)
        times[side].append(
            800 * (1 + change * (side == "patched") + NOISE_MODELS[noise](rng, boot_number))
        )
    return timing_statistics.estimate_change(Sides(tuple(times["base"]), tuple(times["patched"])))


def compute_verdict_rate(verdict, change, noise="normal", boots=DEFAULT_BOOTS, trials=TRIAL_COUNT):
    rng = random.Random(7)
    verdicts = (
        timing_statistics.classify_estimate(simulate_estimate(rng, change, noise, boots))
        for _ in range(trials)
    )
    return sum(actual is verdict for actual in verdicts) / trials


def evaluate_samples(base, patched, platform=Platform.KVM):
    sides = Sides(
        [create_timing_sample(value) for value in base],
        [create_timing_sample(value) for value in patched],
    )
    return timing_statistics.evaluate_timing("switch", sides, platform)


def render_timing(timing):
    return " ".join(plain.render_sections(report.list_sections({"switch": timing})).split())


@pytest.mark.parametrize("noise", NOISE_MODELS)
def test_the_false_positive_rate_is_at_most_5_percent(noise):
    assert compute_verdict_rate(TimingVerdict.INCONCLUSIVE, 0, noise) >= 0.95


@pytest.mark.parametrize(
    ("change", "verdict"), [(0.02, TimingVerdict.SLOWER), (-0.02, TimingVerdict.FASTER)]
)
def test_2_percent_at_1_percent_noise_is_detected_in_90_percent_of_trials(change, verdict):
    assert compute_verdict_rate(verdict, change) >= 0.9


def test_the_interval_is_that_of_a_paired_t_test():
    time = simulate_estimate(random.Random(1), 0.02)
    logs = [
        [math.log(value) for value in side] for side in (time.samples.patched, time.samples.base)
    ]
    expected = stats.ttest_rel(*logs).confidence_interval(0.99)
    assert [time.low, time.high] == pytest.approx([100 * math.expm1(value) for value in expected])


def test_the_estimated_boot_count_is_sufficient():
    # Ratios whose mean is 0.5% and whose standard deviation is that of two boots at 1% noise.
    ratios = [math.exp(0.005 + sign * 0.01354) for sign in (1, -1) * 6]
    timing = evaluate_samples([800] * 12, [800 * ratio for ratio in ratios])
    assert timing.verdict is TimingVerdict.INCONCLUSIVE
    assert (
        0.85
        <= compute_verdict_rate(TimingVerdict.SLOWER, 0.005, boots=timing.boots_needed, trials=400)
        <= 0.95
    )
    assert f"about {timing.boots_needed} boots a side would decide" in render_timing(timing)


@pytest.mark.parametrize("patched", [(100, 100, 100, 100), (125, 80, 125, 80)])
def test_a_zero_change_has_no_sufficient_boot_count(patched):
    timing = evaluate_samples([100] * 4, patched)
    assert (timing.verdict, timing.boots_needed) == (TimingVerdict.INCONCLUSIVE, None)
    assert "even 10,000 boots" in render_timing(timing)


def test_the_first_side_alternates_between_pairs():
    assert (
        "".join(timing_statistics.get_boot_side(boot_number)[0] for boot_number in range(1, 9))
        == "bppbbppb"
    )


def test_emulation_gives_no_result_even_for_a_large_change():
    times = (100, 101, 100, 99), (50, 51, 50, 49)
    assert "Timed under KVM: " in render_timing(evaluate_samples(*times))
    assert "switch faster ns/switch 100.00 49.99 -50.00%" in render_timing(evaluate_samples(*times))
    emulated_timing = evaluate_samples(*times, Platform.EMULATION)
    assert emulated_timing.verdict is TimingVerdict.NO_RESULT
    assert "not a result" in render_timing(emulated_timing)
    assert "faster" not in render_timing(emulated_timing) + report.summarize_timing(emulated_timing)


def test_a_counter_is_reported_only_if_every_boot_read_it():
    base = [create_timing_sample(100, cycles=400, kernel_l1i_misses=3)] * 3
    patched = [create_timing_sample(100, cycles=440, kernel_l1i_misses=3)] * 2 + [
        create_timing_sample(100, cycles=440)
    ]
    timing = timing_statistics.evaluate_timing("switch", Sides(base, patched), Platform.KVM)
    assert list(timing.counters) == ["cycles"]
    assert "cycles/switch 400.00 440.00 +10.00%" in render_timing(timing)
    assert "No PMU counts" in render_timing(evaluate_samples([1, 2, 3], [1, 2, 3]))


def test_the_report_shows_a_mitigation_that_differs():
    base, patched = (
        [create_timing_sample(1) | {"vulnerability.mds": value}] * 3
        for value in ("Vulnerable", "Clear")
    )
    timing = timing_statistics.evaluate_timing("switch", Sides(base, patched), Platform.HARDWARE)
    assert "mds: Clear (on base: Vulnerable)" in render_timing(timing)


@pytest.mark.parametrize("time", [0, -1, "nan", "inf", "fast"])
def test_only_a_positive_number_is_a_sample(time):
    assert timing_statistics.has_sample(create_timing_sample(1), "switch")
    assert not timing_statistics.has_sample(create_timing_sample(time), "switch")


def test_a_value_with_a_missing_digit_is_rejected():
    [(key, text)] = create_timing_facts(time=812.5).items()
    assert timing_statistics.read_fact({key: text}, "switch", "time") == "812.5"
    assert timing_statistics.read_fact({key: text.replace("812", "82")}, "switch", "time") is None


@pytest.mark.parametrize("boots", [-1, 2, 10_001])
def test_an_out_of_range_boot_count_is_rejected(boots):
    with pytest.raises(InputError, match="boots per side"):
        timing_statistics.validate_boot_count(boots)


def test_only_a_timing_loads_scipy():
    modules = "kxlab.workflows.timing_bundle, kxlab.report.timing"
    code = f"import sys, {modules}; exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_vcpu_thread_is_pinned_and_a_missing_one_is_an_error():
    code = "open('/proc/self/comm', 'w').write('CPU 0/KVM'); print(flush=True); input()"
    pipe, [cpu] = subprocess.PIPE, pinning.select_host_cpus(1)
    with subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe) as emulator:
        emulator.stdout.readline()
        pinning.pin_threads(emulator.pid, [cpu])
        assert os.sched_getaffinity(emulator.pid) == {cpu}
        with pytest.raises(HostError, match="1 of QEMU's 2"):
            pinning.pin_threads(emulator.pid, [cpu, cpu])
        emulator.communicate(b"\n")


def test_vcpus_never_share_a_host_cpu():
    allowed_cpus = os.sched_getaffinity(0)
    assert sorted(pinning.select_host_cpus(len(allowed_cpus))) == sorted(allowed_cpus)
    with pytest.raises(HostError, match="needs"):
        pinning.select_host_cpus(len(allowed_cpus) + 1)
