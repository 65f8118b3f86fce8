"""Exit statuses for `git bisect run`, which marks a commit as bad on any status from 1 to 124."""

import os
import sys
from pathlib import Path
lazy from difflib import get_close_matches

SKIP_COMMIT, STOP_BISECTION = 125, 128


def is_bisecting() -> bool:
    """Whether `git bisect run` reads the exit status. Works with invalid arguments too."""
    return _has_bisect_option(sys.argv[1:]) or is_bisect_command()


def is_bisect_command() -> bool:
    """Whether an ancestor process is `git bisect run` with this process's arguments.

    A wrapper script does not match, because it may depend on the documented exit statuses.
    """
    kxlab_arguments = os.fsencode(" ".join(sys.argv[1:]))
    process_id = os.getppid()
    while process_id:
        try:
            arguments = Path(f"/proc/{process_id}/cmdline").read_bytes().split(b"\0")
            status_fields = Path(f"/proc/{process_id}/stat").read_bytes().rpartition(b")")[2]
        except OSError:
            return False
        if os.path.basename(arguments[0]).startswith(b"git"):
            _, separator, command = b" ".join(arguments).partition(b"bisect run ")
            if separator:
                return kxlab_arguments in command
        process_id = int(status_fields.split()[1])
    return False


def _has_bisect_option(arguments: list[str]) -> bool:
    """Match approximately, because --bisect may be the misspelled option."""
    options = [argument.partition("=")[0] for argument in arguments if argument.startswith("-")]
    return bool(get_close_matches("--bisect", options, cutoff=0.8))
