"""Exit statuses and error output."""

import sys
from contextlib import suppress

from kxlab.errors import format_error
lazy from kxlab.report.escaping import escape_text

PASS, FAIL, BAD_INPUT, UNJUDGED = 0, 1, 2, 3
STATUS_BY_VERDICT = {"pass": PASS, "fail": FAIL, "unjudged": UNJUDGED}


def print_error(error: BaseException) -> None:
    with suppress(OSError):
        print(escape_text(f"kxlab: {format_error(error)}"), file=sys.stderr)
