"""A small patch series in a real git repository, and functions that format it as mails."""

import email.message
import email.policy
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

TITLES = [
    "sched: count the switches",
    "mm: rename the pager, in a subject long enough that git folds it over two lines: Größe 大小",
    "firmware: add a blob and mend the DOS notes",
]
CORE_SOURCE = "".join(f"\tline({n});\n" if n % 4 else "\n" for n in range(1, 41)).encode()
NO_GIT_CONFIG_ENV = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def run_git(directory, *arguments, input_bytes=b""):
    identity_options = ["-c", "user.name=kxlab 测试 Tëst", "-c", "user.email=tests@example.org"]
    return subprocess.run(
        ["git", *identity_options, *map(str, arguments)],
        cwd=directory,
        input=input_bytes,
        env={"PATH": os.environ["PATH"], **NO_GIT_CONFIG_ENV},
        stdout=subprocess.PIPE,
        check=True,
    ).stdout


def snapshot_files(directory):
    return {
        str(file.relative_to(directory)): (file.read_bytes(), bool(file.stat().st_mode & 0o100))
        for file in directory.rglob("*")
        if file.is_file() and ".git" not in file.parts
    }


@dataclass(frozen=True)
class SampleSeries:
    base: Path  # a copy of the tree before the series, without .git
    repo: Path
    base_commit: str

    def apply_with_git(self, series, directory):
        """Apply `series` to a copy of base in `directory` with `git apply`. Return the files."""
        shutil.copytree(self.base, directory)
        run_git(directory, "init", "-q")
        for patch in series.patches:
            run_git(directory, "apply", "-p1", "--whitespace=nowarn", input_bytes=patch.diff)
        return snapshot_files(directory)

    def format_patches(self, directory, *options):
        run_git(self.repo, "format-patch", "-q", "-3", "--base=HEAD~3", "-o", directory, *options)
        return sorted(directory.iterdir())


def create_sample_series(directory):
    repo = directory / "repo"

    def commit_files(title, files):
        for name, content in files.items():
            (repo / name).parent.mkdir(parents=True, exist_ok=True)
            (repo / name).write_bytes(content)
        run_git(repo, "add", "-A")
        run_git(repo, "commit", "-q", "-m", title, "-m", "From here on, a body.")

    run_git(directory, "init", "-q", repo)
    commit_files(
        "base",
        {
            "kernel/core.c": CORE_SOURCE,
            "mm/pager.c": b"int pager;\n",
            "mm/gone.c": b"-- not a signature\n",
            "scripts/tool": b"true\n",
            "Documentation/dos.txt": b"one\r\ntwo\r\n\r\nthree\r\n",
        },
    )
    shutil.copytree(repo, directory / "base", ignore=shutil.ignore_patterns(".git"))
    base_commit = run_git(repo, "rev-parse", "HEAD").decode().strip()
    core_source = CORE_SOURCE.replace(b"line(3)", b"count = 3").replace(
        b"line(33)", "/* é */".encode()
    )
    commit_files(TITLES[0], {"kernel/core.c": core_source, "kernel/new.h": b"/* no newline */"})
    (repo / "mm/pager.c").rename(repo / "mm/größe 2.c")
    (repo / "mm/gone.c").unlink()
    (repo / "scripts/tool").chmod(0o755)
    commit_files(TITLES[1], {"mm/empty": b"", "mm/latin1.c": b"/* caf\xe9 */\n"})
    dos_text = b"one\r\n2\r\n\r\nthree\r\n"
    commit_files(TITLES[2], {"firmware/blob": bytes(range(256)), "Documentation/dos.txt": dos_text})
    return SampleSeries(directory / "base", repo, base_commit)


def create_patch_mail(file, name, parent="", encoding="base64", subject=None, day=1):
    """Convert the format-patch `file` to a mail with the Message-ID `name`@example.org."""
    headers, _, body = file.read_bytes().partition(b"\n\n")
    subject = subject or str(
        email.message_from_bytes(headers, policy=email.policy.default)["subject"]
    )
    return create_mail(subject, body, name, parent, encoding, day)


def create_mail(subject, body, name, parent="", encoding="base64", day=1):
    mail = email.message.EmailMessage()
    mail["From"] = "kxlab 测试 <tests@example.org>"
    mail["Subject"] = subject
    mail["Date"] = f"{day} Jan 2024 10:00:00 +0000"
    mail["Message-ID"] = f"<{name}@example.org>"
    if parent:
        mail["In-Reply-To"] = mail["References"] = f"<{parent}@example.org>"
    mail.set_content(body, "text", "plain", cte=encoding, params={"charset": "utf-8"})
    return mail.as_bytes()


def create_mbox(mails):
    return b"".join(
        b"From mboxrd@z Thu Jan  1 00:00:00 1970\n" + mail.replace(b"\nFrom ", b"\n>From ") + b"\n"
        for mail in mails
    )
