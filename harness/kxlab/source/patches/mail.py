"""Splits mailboxes and decodes bodies with git, and parses the tags of a subject line."""

import os
import re
from email.parser import BytesHeaderParser
from email.policy import default
from pathlib import Path

from kxlab import process
from kxlab.errors import InputError
from kxlab.model.base import Record
from kxlab.source.patches.diff import RAW_MAIL_HINT
from kxlab.source.patches.files import MAX_MAILS, Document, check_count

# Outside any repository and with no HOME, git reads none of the user's settings.
NO_GIT_CONFIG = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_DIR": os.devnull}

_MAX_HEADER_LENGTH = 2000  # characters; Python decodes longer ones in quadratic time
_SEPARATOR = re.compile(rb"^From .*\d\d:\d\d", re.M)
_HEADERS = re.compile(rb"(From .*\n)?([!-9;-~]+:.*\n([ \t].*\n)*+)*?Subject:", re.I)
_REPLY = re.compile(r"(re|aw|sv|fwd?|回复|答复)\s*[:\uff1a]|\w{2,3}:\s*\[", re.I)
_NUMBERED_PREFIX = re.compile(r"((?:.*/)?(?:v\d+-)?\d{4}-)[^/]*")
_TAGS = re.compile(r"(\[[^\]]*\]\s*)*")


class Mail(Record, frozen=True):
    """One mail. A plain diff counts as a mail with nothing but a title."""

    file: str
    data: bytes
    title: str
    is_plain_diff: bool = False
    tags: str = ""  # such as "[PATCH v2 1/3]"
    id: str = ""
    parents: tuple[str, ...] = ()  # Message-IDs
    is_reply: bool = False
    revision: int = 1
    number: int = 1
    total: int = 0  # 0 if it has no n/m

    @property
    def name(self) -> str:
        return f"{self.file} {self.tags}" if self.tags else self.file

    @property
    def is_cover_letter(self) -> bool:
        return self.number == 0

    @property
    def numbered_prefix(self) -> str:
        """The file's path up to the NNNN- that format-patch gave it; empty if it has none."""
        match = _NUMBERED_PREFIX.fullmatch(self.file)
        return match[1] if match else ""

    def has_tag(self, tag: str) -> bool:
        return tag in self.tags.upper()


class MailBody(Record, frozen=True):
    message: bytes
    patch: bytes  # from the `---` line on


def split_mailbox(document: Document, scratch_directory: Path) -> list[Mail]:
    """The mails of a document."""
    data = document.data.lstrip(b"\r\n")
    if not (_SEPARATOR.match(data) or _HEADERS.match(data)):
        return [Mail(document.name, data, Path(document.name).name, is_plain_diff=True)]
    separator_count = len(_SEPARATOR.findall(data))
    check_count(separator_count, MAX_MAILS, "mails")
    if separator_count < 2 or not _SEPARATOR.match(data):
        return [_parse_mail(document.name, data)]
    command = ["git", "mailsplit", "-b", "--keep-cr", "--mboxrd", "-o."]
    process.run_command(command, cwd=scratch_directory, env=NO_GIT_CONFIG, input_bytes=data)
    mails = []
    for file in sorted(scratch_directory.iterdir()):
        mails.append(_parse_mail(document.name, file.read_bytes()))
        file.unlink()
    return mails


def decode_body(mail: Mail, scratch_directory: Path) -> MailBody:
    """The text of `mail`, with MIME and transfer encoding decoded and the charset unchanged."""
    if mail.is_plain_diff:
        return MailBody(b"", mail.data)
    command = ["git", "mailinfo", "-n", "--quoted-cr=nowarn", "message", "patch"]
    completed = process.run_command(
        command, cwd=scratch_directory, env=NO_GIT_CONFIG, input_bytes=mail.data, check=False
    )
    if completed.status:
        raise InputError(
            f"{mail.name}: git cannot read this mail: {completed.stderr}", RAW_MAIL_HINT
        )
    return MailBody(
        (scratch_directory / "message").read_bytes(), (scratch_directory / "patch").read_bytes()
    )


def parse_message_ids(text: str) -> list[str]:
    return re.findall(r"<([^<>\s]+)>", text)


def _parse_mail(file_name: str, data: bytes) -> Mail:
    # Where the headers have CRLF, every line gained a CR. Other CRs belong to the patch.
    if re.match(rb"(From .*\n)?+.*\r\n", data):
        data = data.replace(b"\r\n", b"\n")
    parsed = BytesHeaderParser().parsebytes(data.partition(b"\n\n")[0])
    headers = {key.lower(): value for key, value in parsed.raw_items()}
    subject = default.header_fetch_parse("subject", headers.get("subject", "")[:_MAX_HEADER_LENGTH])
    title = " ".join(subject.split())
    parents = parse_message_ids(headers.get("references", "") + headers.get("in-reply-to", ""))
    tags_match = _TAGS.match(title)
    tags = tags_match[0].strip() if tags_match else ""
    title = title.removeprefix(tags).strip()
    revision_match = re.search(r"(?:\b|PATCH|RFC|_)v(\d{1,4})(?![\w.])", tags, re.I)
    number_match = re.search(r"\b(\d{1,4})/(\d{1,4})\b(?!\.\d)", tags)  # not "5.10/5.15"
    # Bots reply with their own tags, such as "[tip: sched/core]", and repeat the diff.
    looks_like_reply = (_REPLY.match(title) and (parents or "[" in title)) or (
        parents and ":" in tags
    )
    return Mail(
        file=file_name,
        data=data,
        title=title or Path(file_name).name,
        tags=tags,
        id="".join(parse_message_ids(headers.get("message-id", ""))[:1]),
        parents=tuple(parents),
        is_reply=bool(looks_like_reply)
        and not (number_match or re.search("PATCH|RFC", tags, re.I)),
        revision=int(revision_match[1]) if revision_match else 1,
        number=int(number_match[1]) if number_match else 1,
        total=int(number_match[2]) if number_match else 0,
    )
