"""One series, in every format that --patch accepts, gives the same tree."""

import bz2
import codecs
import gzip
import io
import lzma
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

import pytest

from kxlab.cache import Cache
from kxlab.errors import HostError, InputError
from kxlab.source import series
from support.mails import (
    TITLES,
    create_mail,
    create_mbox,
    create_patch_mail,
    create_sample_series,
    run_git,
    snapshot_files,
)

OTHER_DIFF = b"---\n--- a/scripts/tool\n+++ b/scripts/tool\n@@ -1 +1 @@\n-true\n+false\n"


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return create_sample_series(tmp_path_factory.mktemp("sample"))


@pytest.fixture
def read_series(tmp_path):
    with Cache(tmp_path / "cache") as cache:
        yield lambda *arguments: series.read_series(
            [str(argument) for argument in arguments], cache
        )


@pytest.fixture
def write_input(tmp_path):
    def write_input(data, name="input"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write_input


@pytest.fixture
def assert_series_applies(sample, read_series, tmp_path):
    def assert_series_applies(*arguments, has_mail_headers=True):
        parsed_series = read_series(*arguments)
        assert sample.apply_with_git(parsed_series, tmp_path / "applied") == snapshot_files(
            sample.repo
        )
        if has_mail_headers:
            assert [patch.subject for patch in parsed_series.patches] == TITLES
            assert parsed_series.base_commit == sample.base_commit

    return assert_series_applies


@pytest.fixture
def files(sample, tmp_path):
    return sample.format_patches(tmp_path / "out", "--cover-letter")


@pytest.fixture
def v2_mails(sample, tmp_path):
    files = sample.format_patches(tmp_path / "v2", "--cover-letter", "-v2")
    return [
        create_patch_mail(file, f"v2-{index}", "v2-0" if index else "v1-0", day=2)
        for index, file in enumerate(files)
    ]


@pytest.fixture
def thread(v2_mails):
    """An old revision, the current revision out of order, and replies that contain diffs."""
    return [
        create_mail("[PATCH 0/1] first try", b"base-commit: " + b"1" * 40 + b"\n", "v1-0"),
        create_mail("[PATCH 1/1] tool: fail", OTHER_DIFF, "v1-1", "v1-0"),
        v2_mails[3],
        *v2_mails,
        create_mail(f"Re: [PATCH v2 1/3] {TITLES[0]}", OTHER_DIFF, "review", "v2-1", day=3),
        create_mail(f"[tip: sched/core] {TITLES[0]}", OTHER_DIFF, "bot", "v2-1", day=4),
        create_mail("[PATCH] tool: how about this", OTHER_DIFF, "idea", "v2-2", day=5),
    ]


def test_individual_files(assert_series_applies, files):
    assert_series_applies(*files)


def test_directory(assert_series_applies, files, write_input):
    write_input(OTHER_DIFF, "out/0001-backup.patch~")
    files[1].rename(files[1].with_suffix(".PATCH"))
    assert_series_applies(files[0].parent)


@pytest.mark.parametrize(
    "options",
    [["-N"], ["-k"], ["--attach"], ["--inline"], ["--no-prefix"], ["--thread"], ["--no-signature"]],
    ids=" ".join,
)
def test_format_patch_options(assert_series_applies, sample, tmp_path, options):
    assert_series_applies(sample.format_patches(tmp_path / "out", *options)[0].parent)


def test_directory_with_two_revisions(assert_series_applies, sample, files):
    files[1].write_bytes(files[1].read_bytes().replace(b"count = 3", b"old"))
    assert_series_applies(sample.format_patches(files[0].parent, "-v2")[0].parent)


def test_cover_letter_with_a_diff(assert_series_applies, files):
    files[0].write_bytes(files[0].read_bytes() + OTHER_DIFF)
    assert_series_applies(files[0].parent)


INPUT_TRANSFORMS = {
    "unmodified": lambda data: data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "blank lines": lambda data: b"\n\n" + data + b"\n\n",
    "no final newline": lambda data: data.removesuffix(b"\n"),
    "trimmed context": lambda data: data.replace(b"\n \n", b"\n\n").replace(b"-- \n", b"--\n"),
    "gzip": gzip.compress,
    "xz": lzma.compress,
    "bzip2": bz2.compress,
}


@pytest.mark.parametrize("transform_name", INPUT_TRANSFORMS)
def test_mbox(assert_series_applies, files, write_input, transform_name):
    assert_series_applies(
        write_input(INPUT_TRANSFORMS[transform_name](b"".join(file.read_bytes() for file in files)))
    )


@pytest.mark.parametrize("transform_name", INPUT_TRANSFORMS)
def test_plain_diff(assert_series_applies, sample, write_input, transform_name):
    assert_series_applies(
        write_input(
            INPUT_TRANSFORMS[transform_name](run_git(sample.repo, "diff", "--binary", "HEAD~3"))
        ),
        has_mail_headers=False,
    )


def test_interdiff_is_not_part_of_the_patch(read_series, sample, write_input):
    mail = run_git(sample.repo, "format-patch", "--stdout", "-1", "--interdiff=HEAD~2", "HEAD")
    assert b"\n  diff --git" in mail
    assert read_series(write_input(mail)).patches[0].diff == run_git(
        sample.repo, "diff", "--binary", "HEAD~"
    )


@pytest.mark.parametrize(("encoding", "line_ending"), [("utf-16", "\r\n"), ("utf-8", "\r")])
def test_other_encodings_and_line_endings(read_series, sample, write_input, encoding, line_ending):
    diff = run_git(sample.repo, "diff", "HEAD~3", "HEAD~2")
    assert (
        read_series(write_input(diff.decode().replace("\n", line_ending).encode(encoding)))
        .patches[0]
        .diff
        == diff
    )


def test_standard_input(assert_series_applies, files, monkeypatch):
    data = b"".join(file.read_bytes() for file in files)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert_series_applies("-")


@pytest.mark.parametrize("line_ending", [b"\n", b"\r\n"])
@pytest.mark.parametrize("encoding", ["quoted-printable", "base64"])
def test_encoded_mails(assert_series_applies, files, write_input, encoding, line_ending):
    mails = [
        create_patch_mail(file, f"m{index}", encoding=encoding) for index, file in enumerate(files)
    ]
    assert_series_applies(
        *(
            write_input(mail.replace(b"\n", line_ending), f"{index}.eml")
            for index, mail in enumerate(mails)
        )
    )


@pytest.mark.parametrize("patch_argument", ["tree", "tree/patches", "tree/patches/series"])
def test_quilt(assert_series_applies, sample, write_input, tmp_path, patch_argument):
    files = sample.format_patches(tmp_path / "out")
    for name, file in zip(["z.patch", "sub/y", "x.diff"], files, strict=True):
        write_input(file.read_bytes(), f"tree/patches/{name}")
    write_input(OTHER_DIFF, "tree/patches/unlisted.patch")
    write_input(b"# mine\r\nz.patch -p1\r\n\r\nsub/y # why\r\nx.diff", "tree/patches/series")
    assert_series_applies(tmp_path / patch_argument)


@pytest.mark.parametrize(
    ("old", "new", "option"),
    [
        ("linux.orig/scripts/tool", "linux/scripts/tool", ""),
        ("scripts/tool.orig", "scripts/tool", ""),
        ("scripts/tool", "scripts/tool", "-p0"),
        ("x/old/scripts/tool", "x/new/scripts/tool", "-p2"),
    ],
)
def test_strip_levels(read_series, sample, write_input, tmp_path, old, new, option):
    header = f"Why.\n\nIndex: {new}\n{'=' * 67}\n--- {old}\t2024-01-01\n+++ {new}\t2024-01-02\n"
    write_input(f"{header}@@ -1 +1 @@\n-true\n+false\n".encode(), "q/one")
    parsed_series = read_series(write_input(f"one {option}\n".encode(), "q/series"))
    assert (
        sample.apply_with_git(parsed_series, tmp_path / "applied")["scripts/tool"][0] == b"false\n"
    )


def test_thread(assert_series_applies, thread, write_input):
    assert_series_applies(write_input(gzip.compress(create_mbox(thread))))


def test_maildir(assert_series_applies, thread, write_input, tmp_path):
    for index, mail in enumerate(reversed(thread)):
        write_input(mail, f"box/{'cur' if index % 2 else 'new'}/{index}.host:2,S")
    assert_series_applies(tmp_path / "box")


def test_partial_reroll(assert_series_applies, files, write_input):
    mails = [
        create_patch_mail(file, f"m{index}", "m0" if index else "")
        for index, file in enumerate(files)
    ]
    mails[2] = create_mail(f"[PATCH 2/3] {TITLES[1]}", OTHER_DIFF, "m2", "m0")
    mails.append(
        create_patch_mail(files[2], "again", "m2", subject=f"[PATCH v2 2/3] {TITLES[1]}", day=2)
    )
    assert_series_applies(write_input(create_mbox(mails)))


def test_patch_after_a_later_numbered_rfc(assert_series_applies, files, write_input):
    rfc = create_mail(f"[RFC PATCH v3] {TITLES[0]}", OTHER_DIFF, "rfc")
    mails = [
        create_patch_mail(file, f"m{index}", "m0" if index else "", day=9)
        for index, file in enumerate(files)
    ]
    assert_series_applies(write_input(create_mbox([*mails, rfc])))


def test_resend(assert_series_applies, sample, files, write_input, tmp_path):
    resent_files = sample.format_patches(
        tmp_path / "again", "--cover-letter", "--subject-prefix=PATCH RESEND"
    )
    assert_series_applies(
        write_input(
            create_mbox(
                create_patch_mail(file, f"m{index}")
                for index, file in enumerate(files + resent_files)
            )
        )
    )


def test_incomplete_revision_does_not_fall_back(read_series, thread, v2_mails, write_input):
    with pytest.raises(InputError, match=r"v2 of the series is incomplete: missing 2/3$"):
        read_series(write_input(create_mbox(mail for mail in thread if mail != v2_mails[2])))


def test_users_settings_are_not_used(
    assert_series_applies, thread, write_input, tmp_path, monkeypatch
):
    write_input(b"[broken", "home/.gitconfig")
    for name in ("HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    run_git(tmp_path, "init", "-q")  # the cache is inside this repository
    run_git(tmp_path, "config", "mailinfo.quotedCR", "nonsense")
    run_git(tmp_path, "config", "b4.listid-preference", "nonsense")
    assert_series_applies(write_input(create_mbox(thread)))
    assert [path.name for path in (tmp_path / "home").iterdir()] == [".gitconfig"]


@pytest.fixture
def archive(thread, monkeypatch):
    """A fake public-inbox server on loopback."""

    class ArchiveHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(self.path)
            is_known_path = path == "/all/v2-1@example.org/t.mbox.gz"
            self.send_response(200 if is_known_path else 503 if "busy" in path else 404)
            self.end_headers()
            if is_known_path:
                self.wfile.write(gzip.compress(create_mbox(thread)))

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), ArchiveHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/all"
        monkeypatch.setenv("KXLAB_LORE", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield url
        server.shutdown()


@pytest.mark.parametrize("patch_argument", ["v2-1@example.org", "<v2-1@example.org>"])
def test_message_id(assert_series_applies, archive, patch_argument):
    assert_series_applies(patch_argument)


def test_link_names_its_server(assert_series_applies, archive, monkeypatch):
    monkeypatch.delenv("KXLAB_LORE")
    assert_series_applies(f"{archive}/v2-1%40example.org/T/#u")


def test_setting_replaces_a_links_server(assert_series_applies, archive):
    assert_series_applies(f"{archive}-elsewhere/v2-1@example.org/")


@pytest.mark.parametrize(
    ("patch_argument", "error_type", "expected_message"),
    [
        ("nobody@example.org", InputError, "neither a file nor a mail"),
        ("busy@example.org", HostError, "cannot fetch"),
        ("fix@2.patch", InputError, "cannot read"),
        ("{archive}/12345", InputError, "no Message-ID"),
    ],
)
def test_fetch_failures(read_series, archive, patch_argument, error_type, expected_message):
    with pytest.raises(error_type, match=expected_message):
        read_series(patch_argument.format(archive=archive))
