"""Selects and orders the mails of a series in a mailbox or directory, and checks completeness."""

import logging
from collections import defaultdict

from kxlab.cache import Cache
from kxlab.errors import InputError
from kxlab.source.patches import b4
from kxlab.source.patches.mail import Mail

_ONE_SERIES_HINT = "Give each series its own --patch, or list the files in a quilt `series` file."


def select_series_mails(name: str, mails: list[Mail], cache: Cache) -> list[Mail]:
    """The newest revision's cover letter and patches, in order."""
    mails = list({mail.id or index: mail for index, mail in enumerate(mails)}.values())
    submitted_mails = _remove_superseded_mails([mail for mail in mails if not mail.is_reply])
    # An unnumbered patch in reply to a numbered series is a reviewer's suggestion.
    numbered_revisions = {mail.revision for mail in submitted_mails if mail.total}
    submitted_mails = [
        each
        for each in submitted_mails
        if each.total or not each.parents or each.revision not in numbered_revisions
    ]
    if len({mail.revision for mail in submitted_mails}) > 1:
        submitted_mails = _select_newest_revision(name, submitted_mails, cache)
    series_list = _group_by_series(submitted_mails)
    _check_series_complete(name, series_list)
    titles = [mail.title for mail in submitted_mails if mail.id and not mail.is_cover_letter]
    if len(series_list) > 1 and len(titles) > len(set(titles)):
        raise InputError(
            f"{name} contains one patch twice, with no version number", _ONE_SERIES_HINT
        )
    return [mail for series in series_list for mail in series]


def check_explicit_mails(mails: list[Mail]) -> None:
    """Check that `mails` are consecutive. With a cover letter, the series must be complete."""
    groups = defaultdict(list)
    for mail in mails:
        if mail.total:
            groups[mail.revision, mail.total].append(mail)
    for (_, total), group in groups.items():
        first_number, last_number = (
            min(mail.number for mail in group),
            max(mail.number for mail in group),
        )
        if missing_numbers := _find_missing_numbers(
            group, first_number, last_number if first_number else total
        ):
            raise _create_incomplete_error("the files given", group[0], missing_numbers)
        if missing_numbers := _find_missing_numbers(group, 1, total):
            logging.getLogger(__name__).warning(
                "kxlab: using a partial series, as specified: without %s",
                _format_patch_numbers(missing_numbers, total),
            )


def _check_series_complete(name: str, series_list: list[list[Mail]]) -> None:
    """Reject an incomplete series. If a stale file is the cause, the error names that file."""
    mails = [mail for series in series_list for mail in series]
    for series in series_list:
        if missing_numbers := _find_missing_numbers(series, 1, series[0].total):
            for mail in series:
                _check_unique_number(name, mail, mails)
            error = _create_incomplete_error(name, series[0], missing_numbers)
            if len(series_list) > 1 and series[0].numbered_prefix:
                error.hint += (
                    f" If {series[0].file} is from an earlier format-patch run, delete it."
                )
            raise error
    # Independent patches may each be 1/1, but a cover letter for one patch rules that out.
    series_with_cover = [series for series in series_list if series[0].is_cover_letter]
    if len(series_with_cover) == 1 and series_with_cover[0][0].total == 1:
        patch = series_with_cover[0][-1]
        if patch.numbered_prefix:
            siblings = [mail for mail in mails if mail.numbered_prefix == patch.numbered_prefix]
            _check_unique_number(name, patch, siblings)


def _check_unique_number(name: str, mail: Mail, mails: list[Mail]) -> None:
    for other in mails:
        if other is mail or other.number != mail.number:
            continue
        same_prefix = mail.numbered_prefix and other.numbered_prefix == mail.numbered_prefix
        if other.total == mail.total or (same_prefix and other.file != mail.file):
            raise InputError(
                f"{name}: two patches claim number {mail.number}:\n"
                f"  {mail.name} {mail.title}\n  {other.name} {other.title}",
                "Delete the stale one: `git format-patch` keeps the files of an earlier run. "
                "If they belong to different series, give each series its own --patch.",
            )


def _remove_superseded_mails(mails: list[Mail]) -> list[Mail]:
    def get_patch_key(mail: Mail) -> tuple[int, int, str]:
        return mail.revision, mail.number, mail.title

    resent_keys = {get_patch_key(mail) for mail in mails if mail.has_tag("RESEND")}
    return [
        mail for mail in mails if mail.has_tag("RESEND") or get_patch_key(mail) not in resent_keys
    ]


def _select_newest_revision(name: str, mails: list[Mail], cache: Cache) -> list[Mail]:
    revisions = defaultdict(list)
    for mail in mails:
        revisions[mail.revision].append(mail)
    _check_revisions_related(name, revisions)
    highest_revision = max(revisions)
    if not all(mail.id for mail in mails):  # never sent, so there is no thread for b4 to read
        return revisions[highest_revision]
    # Numbering starts again when an RFC becomes a PATCH, so only the dates give the order.
    select_by_date = all(mail.has_tag("RFC") for mail in revisions[highest_revision])
    with cache.create_scratch_directory() as scratch_directory:
        selected_mails = b4.select_revision(
            mails, None if select_by_date else highest_revision, scratch_directory
        )
    selected_revision = max((mail.revision for mail in selected_mails), default=highest_revision)
    revision_mails = revisions[selected_revision]
    present_numbers = {(mail.number, mail.total) for mail in revision_mails}
    inherited_mails = [
        mail for mail in selected_mails if (mail.number, mail.total) not in present_numbers
    ]
    cover_letters = [
        each
        for each in mails
        if each.is_cover_letter and each.revision in {mail.revision for mail in inherited_mails}
    ]
    return (
        revision_mails
        + inherited_mails
        + ([] if any(mail.is_cover_letter for mail in revision_mails) else cover_letters[-1:])
    )


def _check_revisions_related(name: str, revisions: dict[int, list[Mail]]) -> None:
    """Reject an older revision that shares no title or Message-ID with the newest."""
    identifiers = {
        revision: {
            identifier
            for each in mails
            for identifier in (each.title, each.id, *each.parents)
            if identifier
        }
        for revision, mails in revisions.items()
    }
    related_identifiers = identifiers.pop(max(identifiers))
    while related_revisions := [
        revision for revision in identifiers if identifiers[revision] & related_identifiers
    ]:
        for revision in related_revisions:
            related_identifiers |= identifiers.pop(revision)
    # Standalone patches are versioned independently, so each must be related by itself.
    titles = {mail.title for mail in revisions[max(revisions)]}
    parent_ids = {
        identifier for mails in revisions.values() for each in mails for identifier in each.parents
    }
    for revision, mails in revisions.items():
        for mail in mails:
            is_standalone = not (
                mail.total or mail.parents or mail.id in parent_ids or mail.title in titles
            )
            if revision in identifiers or is_standalone:
                raise InputError(
                    f"{name} contains v{max(revisions)} of a series, and {mail.title!r}, "
                    "which does not look like an older version of it",
                    _ONE_SERIES_HINT,
                )


def _group_by_series(mails: list[Mail]) -> list[list[Mail]]:
    """The mails as one or more series, each in order. Mailboxes may have them in any order."""
    series_by_total: dict[int, dict[int, Mail]] = {}
    series_list: list[dict[int, Mail]] = []
    for mail in mails:
        series = series_by_total.get(mail.total)
        if series is None or mail.number in series:
            series = series_by_total[mail.total] = {}
            series_list.append(series)
        series[mail.number] = mail
    return [[series[number] for number in sorted(series)] for series in series_list]


def _find_missing_numbers(mails: list[Mail], first_number: int, last_number: int) -> list[int]:
    return sorted(set(range(first_number, last_number + 1)) - {mail.number for mail in mails})


def _format_patch_numbers(numbers: list[int], total: int) -> str:
    suffix = f" and {len(numbers) - 10} more" if len(numbers) > 10 else ""
    return ", ".join(f"{number}/{total}" for number in numbers[:10]) + suffix


def _create_incomplete_error(name: str, mail: Mail, missing_numbers: list[int]) -> InputError:
    version = f"v{mail.revision} of " if mail.revision > 1 else ""
    return InputError(
        f"{name}: {version}the series is incomplete: "
        f"missing {_format_patch_numbers(missing_numbers, mail.total)}",
        "Give the whole thread: its lore link, or its mbox.gz. To leave a patch out on purpose, "
        "list the others in a quilt `series` file.",
    )
