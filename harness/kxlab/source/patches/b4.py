"""Runs b4 to fetch a thread and to select the mails of a revision."""

import os
import re
import sys
from email.parser import BytesHeaderParser
from pathlib import Path
from urllib.parse import unquote

from kxlab import process
from kxlab.errors import HostError, InputError
from kxlab.source.patches.files import PATCH_FILE
from kxlab.source.patches.mail import NO_GIT_CONFIG, Mail, parse_message_ids

_TIMEOUT_SECONDS = 120
_URL = re.compile(r"https?://", re.I)
_MESSAGE_ID = re.compile(r"<[^<>\s]+@[^<>\s]+>|[^<>\s/]+@[^<>\s/]+")
_NETWORK_SETTING = re.compile(r"(https?|all|no)_proxy|(requests|curl)_ca_bundle", re.I)


def is_remote(argument: str) -> bool:
    """Whether `argument`, which names no file, is a URL or a Message-ID and not a mistyped path."""
    if _URL.match(argument):
        return True
    return bool(_MESSAGE_ID.fullmatch(argument)) and not PATCH_FILE.search(argument)


def fetch_thread(argument: str, scratch_directory: Path) -> bytes:
    """The thread of a URL or Message-ID, as an mbox. KXLAB_LORE overrides the server."""
    server = os.environ.get("KXLAB_LORE", "").rstrip("/")
    if server and not _URL.match(server):
        raise InputError(f"KXLAB_LORE must be an http or https address, not {server!r}")
    thread_reference = argument
    if _URL.match(argument):
        thread_reference = re.split("[?#]", argument)[0]
        message_ids = [
            unquote(part) for part in thread_reference.split("/")[3:] if "@" in unquote(part)
        ]
        if not message_ids:
            raise InputError(
                f"{argument} has no Message-ID in it",
                "Give the mail's link on lore.kernel.org, or download the patch and give the file.",
            )
        # b4 requires a literal @ in a URL.
        thread_reference = message_ids[0] if server else thread_reference.replace("%40", "@")
    server_options = ["-c", f"b4.midmask={server}/%s"] if server else []
    completed = _run_b4(
        [*server_options, "mbox", "--no-cache", "-o", "-", "--", thread_reference],
        scratch_directory,
    )
    if completed.status == 0 and completed.stdout:
        return completed.stdout
    error_line = completed.stderr.rpartition("\n")[2]
    if re.search(r"\b404$|No messages found", error_line):
        raise InputError(
            f"{argument} is neither a file nor a mail that the archive has ({error_line})"
        )
    raise HostError(
        f"cannot fetch {argument}: {error_line}",
        "Download the thread's mbox.gz and give that file, or set KXLAB_LORE to a mirror.",
    )


def select_revision(mails: list[Mail], revision: int | None, scratch_directory: Path) -> list[Mail]:
    """The patches of `revision`, or of the last one sent. A partial reroll gets earlier patches."""
    for subdirectory in ("cur", "new", "tmp"):
        (scratch_directory / "thread" / subdirectory).mkdir(parents=True)
    for index, mail in enumerate(mails):
        (scratch_directory / "thread" / "cur" / f"{index:05}").write_bytes(mail.data)
    options = ["--no-add-trailers", "--allow-unicode-control-chars", "--save-as-maildir"]
    options += ["--use-version", str(revision)] if revision else []
    completed = _run_b4(
        ["--offline-mode", "am", *options, "-m", "thread", "-o", "out"], scratch_directory
    )
    if completed.status:
        error_line = completed.stderr.rpartition("\n")[2]
        raise InputError(
            f"{mails[0].file}: b4 cannot select a revision: {error_line}",
            "Give the mails of one revision alone.",
        )
    # Only the Message-IDs are used, because b4 re-encodes the mails that it writes.
    selected_ids = {
        message_id
        for file in scratch_directory.glob("out/*/new/*")
        for message_id in parse_message_ids(
            BytesHeaderParser().parsebytes(file.read_bytes())["message-id"]
        )
    }
    return [mail for mail in mails if mail.id in selected_ids]


def _run_b4(arguments: list[str], scratch_directory: Path) -> process.CompletedProcess:
    network_variables = {
        key: value for key, value in os.environ.items() if _NETWORK_SETTING.fullmatch(key)
    }
    options = ["--no-stdin", "--no-interactive", "-c", "b4.attestation-policy=off"]
    return process.run_command(
        [sys.executable, "-P", "-m", "b4.command", *options, *arguments],
        cwd=scratch_directory,
        env={
            **network_variables,
            **NO_GIT_CONFIG,
            "HOME": str(scratch_directory),
            "PYTHONUTF8": "1",
        },
        check=False,
        timeout=_TIMEOUT_SECONDS,
    )
