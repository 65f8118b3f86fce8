"""Five pull requests, played through the gate's workflow files on any kernel repository.

Each scenario starts from the same commit of main, and from the caches that its run saved.
"""

import re
import time
from contextlib import contextmanager
from dataclasses import dataclass

from kxlab.model.result import load_result
from support.actions import MAIN_REF
from support.github import MAINTAINER, run_git

MAX_CACHE_BYTES = 10 * 10**9
# make compiles these for every link, or from the linked kernel.
_RELINK_OBJECT = re.compile(r"init/version.*|\.vmlinux\.export\.o|arch/\w+/boot/.*")


@dataclass(frozen=True)
class ScenarioEdits:
    """Each edit is (path, old, new), where `old` occurs once."""

    driver_fix: tuple  # in a file that only object targets compile
    break_32_bit: tuple  # its `new` starts with the line that has the finding
    growth: tuple
    architecture_break: tuple  # fails the kernel build of `broken_arch` alone
    broken_arch: str
    # Edits to four different C files, which every kernel has.
    first_push: tuple[tuple, tuple]
    second_push: tuple
    branch_move: tuple


class ScenarioPlayer:
    def __init__(self, ci, edits):
        self.ci, self.github, self.edits = ci, ci.github, edits
        self._initial_commit = run_git(self.github.origin, "rev-parse", "main")
        with self._measure_run("main"):
            self.run_push()
        self._initial_caches = dict(ci.caches)

    def play_scenario(self, scenario):
        run_git(self.github.origin, "checkout", "--quiet", "-B", "main", self._initial_commit)
        for name in self.ci.caches.keys() - self._initial_caches.keys():
            self.ci.caches.pop(name).unlink()
        with self._measure_run(scenario.__name__.removeprefix("play_")):
            scenario(self)

    @contextmanager
    def _measure_run(self, name):
        start_time = time.monotonic()
        yield
        sizes = {key: archive.stat().st_size for key, archive in self.ci.caches.items()}
        branch_bytes = sum(size for (ref, _), size in sizes.items() if ref == MAIN_REF)
        print(
            f"\n{name}: {time.monotonic() - start_time:.0f} s; uncompressed caches: "
            f"{branch_bytes / 1e6:.1f} MB of main, "
            f"{(sum(sizes.values()) - branch_bytes) / 1e6:.1f} MB of the pull request"
        )
        # GitHub evicts the archives that a later one has superseded.
        newest_sizes = {(ref, key.split("-")[1]): size for (ref, key), size in sizes.items()}
        assert sum(newest_sizes.values()) <= MAX_CACHE_BYTES

    def commit_edits(self, branch, *edits):
        self.github.switch_branch(branch)
        files = {}
        for path, old, new in edits:
            text = (self.github.origin / path).read_text()
            assert text.count(old) == 1, f"{old!r} occurs {text.count(old)} times in {path}"
            files[path] = text.replace(old, new)
        return self.github.commit_files(branch, files)

    def open_pull_request(self, *edits):
        branch = f"topic-{len(self.github.pulls) + 1}"
        self.commit_edits(branch, *edits)
        return self.github.open_pull_request(branch)

    def run_push(self):
        return self.require_verdict(self.ci.run_push(), "pass")

    def require_verdict(self, jobs, expected_verdict):
        """Return the result of the run that has `jobs`."""
        result = load_result(self.ci.get_last_artifact("kxlab-result"))
        logs = "\n".join(job.log for job in jobs.values())
        assert result.verdict == expected_verdict, logs
        assert [name for name, job in jobs.items() if not job.ok] == (
            [] if expected_verdict == "pass" else ["verdict"]
        ), logs
        return result

    def require_compiles(self, side, *edits):
        """Each of the last run's builds of `side` compiled only the files of `edits`."""
        expected_objects = {path.removesuffix(".c") + ".o" for path, _, _ in edits}
        logs = list(self.ci.get_last_artifact("kxlab-result").glob(f"*/{side}-build.log"))
        assert logs
        for log in logs:
            objects = re.findall(r"(?m)^  CC +(\S+\.o)$", log.read_text())
            compiled_objects = {name for name in objects if not _RELINK_OBJECT.fullmatch(name)}
            assert compiled_objects <= expected_objects, log


def play_driver_fix(player):
    pull = player.open_pull_request(player.edits.driver_fix)
    result = player.require_verdict(player.ci.run_pull_request(pull), "pass")
    assert result.hunks_built == result.hunks_total == 1


def play_32_bit_break(player):
    path, _, new = player.edits.break_32_bit
    pull = player.open_pull_request(player.edits.break_32_bit)
    line = (player.github.origin / path).read_text().partition(new)[0].count("\n") + 1
    jobs = player.ci.run_pull_request(pull)
    result = player.require_verdict(jobs, "fail")
    assert {target.arch for target in result.targets if target.findings} <= {"i386", "arm"}
    annotations = jobs["verdict"].annotations
    assert {(each["file"], each["line"]) for each in annotations} == {(path, str(line))}


def play_accepted_growth(player):
    pull = player.open_pull_request(player.edits.growth)
    result = player.require_verdict(player.ci.run_pull_request(pull), "fail")
    assert {f.key for target in result.targets for f in target.findings} == {"size:bytes"}
    player.github.add_comment(pull["number"], MAINTAINER, "/kxlab accept size:bytes A new table.")
    player.require_verdict(player.ci.rerun_verdict(pull), "pass")
    assert "A new table" in player.github.get_bot_comments(pull)[0]


def play_broken_branch(player):
    player.commit_edits("main", player.edits.architecture_break)
    player.run_push()
    pull = player.open_pull_request(player.edits.second_push)
    result = player.require_verdict(player.ci.run_pull_request(pull), "pass")
    broken_arches = {target.arch for target in result.targets if target.accepted_missing_results}
    assert broken_arches == {player.edits.broken_arch}


def play_moved_branch(player):
    edits = player.edits
    pull = player.open_pull_request(*edits.first_push)
    player.require_verdict(player.ci.run_pull_request(pull), "pass")
    base = player.commit_edits("main", edits.branch_move)
    player.run_push()
    player.require_compiles("base", edits.branch_move)
    player.commit_edits(pull["head"]["ref"], edits.second_push)
    jobs = player.ci.run_pull_request(pull)
    player.require_verdict(jobs, "pass")
    assert any(f"-branch-{base}-" in key for key in jobs["x86_64"].restored_cache_keys)
    player.require_compiles("base", edits.branch_move)
    player.require_compiles("patched", edits.branch_move, edits.second_push)


SCENARIOS = (
    play_driver_fix,
    play_32_bit_break,
    play_accepted_growth,
    play_broken_branch,
    play_moved_branch,
)
