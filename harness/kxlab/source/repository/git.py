"""Reads a user's git repository. No command refreshes its index, moves a ref or adds an object."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kxlab import process
from kxlab.errors import HostError, InputError
from kxlab.source.store import File

SUBMODULE_MODE = "160000"

# Set in hooks and under `git bisect run`. They would redirect a command to another repository.
_REPOSITORY_VARIABLES = frozenset(
    {
        "GIT_ALTERNATE_OBJECT_DIRECTORIES",
        "GIT_COMMON_DIR",
        "GIT_DIR",
        "GIT_INDEX_FILE",
        "GIT_OBJECT_DIRECTORY",
        "GIT_PREFIX",
        "GIT_WORK_TREE",
    }
)


@dataclass(frozen=True)
class Repository:
    root: Path
    environment: Mapping[str, str] = frozendict()  # additional variables for each command

    def run_command(
        self, *arguments: str, input_bytes: bytes = b"", check: bool = True
    ) -> process.CompletedProcess:
        environment = self._build_environment()
        command = ["git", *arguments]
        return process.run_command(
            command, cwd=self.root, env=environment, input_bytes=input_bytes, check=check
        )

    def read_output(self, *arguments: str) -> str:
        """The command's standard output, or "" if it fails."""
        completed = self.run_command(*arguments, check=False)
        return "" if completed.status else os.fsdecode(completed.stdout).strip()

    def read_records(self, *arguments: str) -> list[str]:
        """The command's NUL-terminated output records."""
        return os.fsdecode(self.run_command(*arguments).stdout).split("\0")[:-1]

    def find_commit(self, revision: str) -> str:
        """The commit id of `revision`, or "" if there is none."""
        return self.read_output(
            "rev-parse", "-q", "--verify", "--end-of-options", f"{revision}^{{commit}}"
        )

    def resolve_commit(self, revision: str) -> str:
        if commit_id := self.find_commit(revision):
            return commit_id
        stderr = self.run_command("rev-parse", "--git-dir", check=False).stderr
        hint = "Find its name with `git branch -a` or `git log --oneline`, or `git fetch` it."
        raise InputError(f"{self.root} has no commit {revision!r}", stderr or hint)

    def describe_commit(self, commit: str) -> str:
        options = ("-1", "--no-commit-header", '--format=%h ("%s")', "--abbrev=12")
        return self.run_command("rev-list", *options, commit).text.strip()

    def list_commits(self, base: str, head: str, *options: str) -> list[tuple[str, str]]:
        """Id and subject of each commit after `base`, oldest first."""
        text = self.run_command("rev-list", "--reverse", "--topo-order", "--no-commit-header",
                                "--format=%H %s", *options, f"{base}..{head}").text  # fmt: skip
        return [line.partition(" ")[::2] for line in text.split("\n") if line]

    def read_commit_messages(self, base: str, head: str, *options: str) -> dict[str, str]:
        """The message of each commit after `base`, by commit id."""
        arguments = ("--no-commit-header", "--format=%H %B%x00", *options, f"{base}..{head}")
        records = self.read_records("rev-list", *arguments)
        return dict(record.lstrip().partition(" ")[::2] for record in records)

    def read_commit_header(self, commit: str, field: str) -> list[str]:
        """The values of `field` in the commit object. A shallow boundary does not hide parents."""
        header = self.run_command("cat-file", "commit", commit).text.partition("\n\n")[0]
        rows = (line.partition(" ") for line in header.split("\n"))
        return [value for name, _, value in rows if name == field]

    def get_git_path(self, name: str) -> Path:
        """The path of `name` in the git directory that all work trees share."""
        return self.root / self.read_output("rev-parse", "--git-common-dir") / name

    def with_object_directory(self, directory: Path, *, include_existing: bool) -> Repository:
        """This repository, with new objects written to `directory`."""
        (directory / "info").mkdir(parents=True)
        if include_existing:
            (directory / "info/alternates").write_bytes(os.fsencode(self.get_git_path("objects")))
        environment = frozendict(self.environment, GIT_OBJECT_DIRECTORY=str(directory))
        return Repository(self.root, environment)

    def read_blobs(self, entries: Sequence[str], request_file: Path) -> Iterator[File]:
        """The stored bytes of each "MODE BLOB-ID". `request_file` is a temporary path."""
        request_file.write_text("".join(f"{entry.split()[1]}\n" for entry in entries))
        with (
            request_file.open("rb") as requests,
            process.spawn_process(
                ["git", "cat-file", "--batch", "--buffer"],
                cwd=self.root,
                env=self._build_environment(),
                stdin=requests,
                stderr=process.DEVNULL,
            ) as child,
        ):
            assert child.stdout
            for entry in entries:
                header = child.stdout.readline().split()
                data = child.stdout.read(int(header[2]) + 1) if len(header) == 3 else b""
                if not data or len(data) != int(header[2]) + 1:
                    raise HostError(f"git could not read object {entry.split()[1]} in {self.root}")
                yield File(entry.split()[0], data[:-1])

    def _build_environment(self) -> dict[str, str]:
        # The user's environment selects their git configuration, credentials and proxy.
        inherited = {
            name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES
        }
        return {
            **inherited,
            "LC_ALL": "C",
            "GIT_NO_LAZY_FETCH": "1",
            "GIT_OPTIONAL_LOCKS": "0",
            "GIT_TERMINAL_PROMPT": "0",
            **self.environment,
        }
