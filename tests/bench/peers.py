"""Times kxlab beside its peers, on one tree and one series, and prints the ratios.

usage: peers.py DIRECTORY [GROUP...]

DIRECTORY stores the tree and the timings. With GROUP arguments, only those are measured again.
"""

import json
import sys

import kxlab_timings
import peer_timings
from bench_tree import open_workspace

GROUPS = {
    "vng-cold": peer_timings.measure_vng_cold,
    "vng-warm": peer_timings.measure_vng_warm,
    "vng-series": peer_timings.measure_vng_series,
    "tuxmake": peer_timings.measure_tuxmake,
    "cold": kxlab_timings.measure_cold,
    "warm": kxlab_timings.measure_warm,
    "five": kxlab_timings.measure_all_arches,
    "every-check": kxlab_timings.measure_every_check,
    "driver": kxlab_timings.measure_driver,
    "example": kxlab_timings.measure_example,
    "make": peer_timings.measure_make,
    "quick": kxlab_timings.measure_quick,
    "revision": kxlab_timings.measure_revision,
    "error": kxlab_timings.measure_compile_error,
    "moved": kxlab_timings.measure_moved_base,
}

# The case, kxlab's measurement, the peer's measurement, and the goal. The goals in seconds are for
# a machine on which a lean kernel takes 145 s.
ROWS = [
    ("Cold, the same config", "cold", "tuxmake.cold", "1.7x"),
    ("Cold, x86_64, each tool's default config", "cold", "vng.cold", "10x"),
    ("Warm, a one-file edit, x86_64", "edit", "vng.edit", "10x"),
    ("The same edit, five architectures", "five", None, "20 s"),
    ("The same edit, five architectures, every check", "every-check", None, "90 s"),
    ("Warm, an edit to a driver, every check", "driver", None, "30 s"),
    ("The same, `--check compile`", "driver-compile", None, "20 s"),
    ("Nothing changed, every check", "unchanged", None, "1.5 s"),
    ("Cold, one driver file, every check", "driver-cold", None, "780 s"),
    ("Cold, the example series, every check", "example", None, "1,680 s"),
    ("Boot, run a command, exit", "exec", "vng.exec", "10x"),
    ("The same, after a search of the work tree for edits", "exec-scan", "vng.exec", ""),
    ("Warm base, the example with `--quick`", "quick", "make.series", "5x"),
    ("The example's next revision, x86_64", "revision", "vng.edit", "5x"),
    ("Empty cache, until a compile error shows", "error", None, "60 s"),
    ("Base moved by three commits", "moved", "make.moved", "1x"),
]


def format_table(measurements):
    parts = ("vng.build", "vng.exec", "vng.series", "vng.exec")
    if all(part in measurements for part in parts):
        measurements = measurements | {"vng.cold": sum(measurements[part] for part in parts)}

    def format_measurement(name):
        unit = "{:.0f} objects" if name.endswith(".moved") else "{:.1f} s"
        return unit.format(measurements[name]) if name in measurements else "not measured"

    yield "| Case | kxlab | Against | Ratio | Goal |\n|---|---|---|---|---|"
    for case, name, peer, goal in ROWS:
        kxlab_key = f"kxlab.{name}"
        peer_cell = f"{peer.partition('.')[0]}: {format_measurement(peer)}" if peer else ""
        ratio = (
            f"{measurements[peer] / measurements[kxlab_key]:.2f}x"
            if {kxlab_key, peer} <= measurements.keys()
            else ""
        )
        yield f"| {case} | {format_measurement(kxlab_key)} | {peer_cell} | {ratio} | {goal} |"


def main(directory, *names):
    workspace = open_workspace(directory)
    file = workspace.directory / "times.json"
    measurements = json.loads(file.read_text()) if file.exists() else {}
    if unknown := set(names) - GROUPS.keys():
        raise SystemExit(
            f"Unknown groups: {', '.join(unknown)}. The groups are {', '.join(GROUPS)}."
        )
    for group in names or GROUPS:
        for name, value in GROUPS[group](workspace):
            print(f"{name}: {value:.2f}", file=sys.stderr)
            measurements[name] = value
            file.write_text(json.dumps(measurements, indent=1))
    print(*format_table(measurements), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
