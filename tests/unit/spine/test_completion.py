"""`kxlab --install-completion`, tested with a real bash."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

COMPLETION_SCRIPT = """. ~/.bashrc
read -r _ _ _ _ function _ < <(complete -p kxlab)
COMP_WORDS=(kxlab "$@") COMP_CWORD=$#
"$function" kxlab
echo "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(
    ("arguments", "expected_completion"),
    [(["doc"], "doctor"), (["run", "--unc"], "--unconfined"), (["run", "--accel", "t"], "tcg")],
)
def test_bash_completes(tmp_path, arguments, expected_completion):
    env = {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    # kxlab detects the shell from its parent process, so `&& :` stops bash from calling exec.
    subprocess.run(["bash", "-c", "kxlab --install-completion && :"], env=env, check=True)
    assert subprocess.check_output(
        ["bash", "-c", COMPLETION_SCRIPT, "bash", *arguments], env=env, text=True
    ) == (f"{expected_completion}\n")
