"""`kxlab gdb --replay` refuses a file that it cannot replay safely."""

import msgspec
import pytest

from kxlab.build.kconfig import KconfigRequest
from kxlab.cache import Cache
from kxlab.context.crash_reports import SavedBoot
from kxlab.context.host_resources import open_host_resources
from kxlab.errors import InputError
from kxlab.guest.plan import BootPlan
from kxlab.model.records import Diagnostic
from kxlab.model.spec import TargetSpec
from kxlab.source.store import Source
from kxlab.workflows.interactive import prepare_replay


def encode_boot(**registers):
    source = Source("id", "../elsewhere")
    saved_boot = SavedBoot(
        spec=TargetSpec("x86_64"),
        kconfig_request=KconfigRequest(),
        base=source,
        source=source,
        root_archive="",
        plan=BootPlan("smoke", (), files=frozendict(program=b"\x7fELF\xff")),
        report=Diagnostic("Oops", "Oops", registers=frozendict(registers)),
    )
    return msgspec.json.encode(saved_boot)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (None, "cannot read"),
        (b"{}", "is not a boot that kxlab saved"),
        (encode_boot(rax="0\nquit"), "is not a boot that kxlab saved"),
        (encode_boot(rax="0"), "is not in this cache"),
    ],
    ids=["missing", "other-json", "gdb-command-as-register", "unknown-source"],
)
def test_a_file_that_cannot_be_replayed_is_bad_input(tmp_path, content, expected_message):
    path = tmp_path / "smoke.replay"
    if content:
        path.write_bytes(content)
    with (
        Cache(tmp_path / "cache") as cache,
        open_host_resources(cache) as host,
        pytest.raises(InputError, match=expected_message),
    ):
        prepare_replay(path, host, print)
