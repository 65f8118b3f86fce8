"""Runs `compile` on real changes: the files that differ between two stable releases.

usage: stable_update.py OLD_FILES OUTPUT_DIRECTORY COUNT [RUN OPTIONS]

OLD_FILES holds the older release's version of each file that the distribution's source has changed
since. Each sampled file is one patch. Its base is the distribution's source with that file
reverted, so patched has everything that the change needs.
"""

import difflib
import random
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from kxlab.config.architecture import find_arches_for_path
from support import kernels

SEED, SAMPLE_SIZE = 17, 300


def sample_files(old_directory):
    """Return C files and headers, without those of compile-only architectures and deleted ones."""
    paths = sorted(str(file.relative_to(old_directory)) for file in old_directory.rglob("*.[ch]"))
    candidates = [
        path
        for path in paths
        if all(arch.is_bootable for arch in find_arches_for_path(path))
        and kernels.read_original_source(path)
    ]
    return random.Random(SEED).sample(candidates, SAMPLE_SIZE)


def write_patches(directory, old_directory, paths):
    """Write revert.patch and change.patch for `paths`, and return the options that apply them."""
    directory.mkdir(parents=True, exist_ok=True)
    revert_lines, change_lines = [], []
    for path in paths:
        old_lines = (old_directory / path).read_text().splitlines(keepends=True)
        new_lines = kernels.read_original_source(path).splitlines(keepends=True)
        revert_lines += difflib.unified_diff(new_lines, old_lines, f"a/{path}", f"b/{path}")
        change_lines += difflib.unified_diff(old_lines, new_lines, f"a/{path}", f"b/{path}")
    (directory / "revert.patch").write_text("".join(revert_lines))
    (directory / "change.patch").write_text("".join(change_lines))
    return ["--prereq", directory / "revert.patch", "--patch", directory / "change.patch"]


def main(old_directory, output_directory, count, *options):
    for index, path in enumerate(sample_files(Path(old_directory))[: int(count)]):
        directory = Path(output_directory, str(index)).absolute()
        if (directory / "out/result.json").exists():
            continue
        patch_options = write_patches(directory, Path(old_directory), [path])
        start_time = time.monotonic()
        run = kernels.run_with_edits(
            directory, options=["--check", "compile", *patch_options, *options]
        )
        print(f"RESULT {index} {path}: exit {run.status}, {time.monotonic() - start_time:.0f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
