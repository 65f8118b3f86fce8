"""Reads the arguments of --patch or --prereq as an ordered series."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from kxlab.cache import Cache
from kxlab.errors import InputError
from kxlab.model.base import Record
from kxlab.model.change import Patch, Series
from kxlab.source.patches import b4, backports, diff, files, mail, thread
from kxlab.source.patches.mail import Mail

_BASE_COMMIT = re.compile(rb"^base-commit: +([0-9a-f]{7,64})[ \t\r]*$", re.I | re.M)
_PREREQUISITE_ID = re.compile(rb"^prerequisite-patch-id: +([0-9a-f]{40,64})[ \t\r]*$", re.M)


class _SeriesItem(Record, frozen=True):
    """A patch or cover letter of the series, not yet decoded."""

    mail: Mail
    strip_level: int | None = None  # from quilt's -p option
    reverse: bool = False  # quilt's -R
    explicit: bool = False  # an argument named this mail, and not a mailbox or directory


def read_series(arguments: Sequence[str], cache: Cache) -> Series:
    """The patches that the arguments name, in order. "-" is standard input."""
    reader = files.DocumentReader()
    items: list[_SeriesItem] = []
    for argument in arguments:
        items += _collect_items(argument, reader, cache)
        files.check_count(
            sum(not item.mail.is_cover_letter for item in items), files.MAX_PATCHES, "patches"
        )
    with ThreadPoolExecutor() as pool:
        partial_series = list(pool.map(lambda item: _decode_item(item, cache), items))
    patches = _collect_patches(items, partial_series)
    thread.check_explicit_mails([item.mail for item in items if item.explicit])
    if arguments and not patches:
        raise InputError(f"{items[0].mail.file} contains no patch", diff.RAW_MAIL_HINT)
    # The first base-commit applies: that of a later series includes the earlier patches.
    base_commit = next(
        (partial.base_commit for partial in partial_series if partial.base_commit), ""
    )
    prerequisite_ids = dict.fromkeys(
        each for partial in partial_series for each in partial.prerequisite_ids
    )
    return Series(patches, base_commit, tuple(prerequisite_ids))


def _collect_patches(items: list[_SeriesItem], partial_series: list[Series]) -> tuple[Patch, ...]:
    """The patches of `partial_series`, each with the earlier file that has its number, if any."""
    first_files: dict[str, str] = {}
    patches = []
    for item, partial in zip(items, partial_series, strict=True):
        for patch in partial.patches:
            first_file = first_files.setdefault(item.mail.numbered_prefix, item.mail.file)
            if item.mail.numbered_prefix and first_file != item.mail.file:
                patches.append(msgspec.structs.replace(patch, same_number_as=first_file))
            else:
                patches.append(patch)
    return tuple(patches)


def _collect_items(argument: str, reader: files.DocumentReader, cache: Cache) -> list[_SeriesItem]:
    if not argument:
        raise InputError("a patch's name is empty")
    path = Path(argument)
    is_single_document = False
    with cache.create_scratch_directory() as scratch_directory:
        if argument == "-":
            documents, is_single_document = [reader.read_stdin()], True
        elif not os.path.lexists(path) and b4.is_remote(argument):
            with cache.create_scratch_directory() as home_directory:
                documents = [
                    reader.decode_document(argument, b4.fetch_thread(argument, home_directory))
                ]
        elif series_file := files.find_quilt_series(path):
            return [
                _SeriesItem(each, entry.strip_level, entry.reverse)
                for entry in files.read_quilt_entries(series_file, reader)
                for each in mail.split_mailbox(reader.read_file(entry.file), scratch_directory)
            ]
        elif os.path.isdir(path):
            documents = [reader.read_file(file) for file in files.list_patch_files(path)]
        else:
            documents, is_single_document = [reader.read_file(path)], True
        mails: list[Mail] = []
        for document in documents:
            mails += mail.split_mailbox(document, scratch_directory)
            files.check_count(len(mails), files.MAX_MAILS, "mails")
    if is_single_document and len(mails) == 1:
        return [_SeriesItem(mails[0], explicit=True)]
    name = documents[0].name if is_single_document else argument
    if selected_mails := thread.select_series_mails(name, mails, cache):
        return [_SeriesItem(each) for each in selected_mails]
    raise InputError(f"{name} contains only replies, and no patch", diff.RAW_MAIL_HINT)


def _decode_item(item: _SeriesItem, cache: Cache) -> Series:
    item_mail = item.mail
    with cache.create_scratch_directory() as scratch_directory:
        body = mail.decode_body(item_mail, scratch_directory)
    text = body.message + body.patch
    base_match = _BASE_COMMIT.search(text)
    base_commit = base_match[1].decode().lower() if base_match else ""
    prerequisite_ids = tuple(each.decode() for each in _PREREQUISITE_ID.findall(text))
    # A mail that starts a discussion has no tag, and a cover letter's diff is only an illustration.
    is_discussion = item_mail.id and not (
        item_mail.tags or item.explicit or diff.contains_diff(text)
    )
    if item_mail.is_cover_letter or is_discussion:
        return Series((), base_commit, prerequisite_ids)
    is_mail = not item_mail.is_plain_diff
    diff.reject_web_page(item_mail.file, text, is_mail=is_mail)
    diff_bytes = diff.extract_diff(
        item_mail.name, body.patch or body.message, item.strip_level, is_mail=is_mail
    )
    message = backports.extract_message(item_mail, body)
    patch = Patch(
        item_mail.name,
        item_mail.title,
        diff_bytes,
        item.reverse,
        is_backport=not item.reverse and backports.names_upstream_commit(message),
        is_fix=item.reverse or backports.is_fix_message(item_mail.title, message),
    )
    return Series((patch,), base_commit, prerequisite_ids)
