"""A real Dask cluster on loopback, over TLS, whose workers each have their own cache."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import msgspec
import psutil

from kxlab.model.result import load_result
from support import mini

# Makes a build block until `resume_builds` terminates its sleep process.
PAUSE_BUILD = mini.create_build_hook("(sleep 3600 || true) 2>/dev/null")
_LOOPBACK_OPTIONS = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


def wait_until(condition):
    """Return the first true value of `condition()`. The timeout prevents a hung test."""
    for _ in range(2400):
        if value := condition():
            return value
        time.sleep(0.05)
    raise AssertionError("the condition was still false after 120 s")


def create_tls_settings(directory):
    """Create a self-signed certificate in `directory`, and return Dask's TLS variables."""
    directory.mkdir()
    key, cert = str(directory / "key.pem"), str(directory / "cert.pem")
    key_options = [
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-subj",
        "/CN=kxlab",
    ]
    command = ["openssl", "req", "-x509", *key_options, "-keyout", key, "-out", cert]
    subprocess.run(command, check=True, capture_output=True)
    settings = {"CA_FILE": cert}
    for role in ("SCHEDULER", "WORKER", "CLIENT"):
        settings |= {f"{role}__CERT": cert, f"{role}__KEY": key}
    return {f"DASK_DISTRIBUTED__COMM__TLS__{name}": value for name, value in settings.items()}


class DaskCluster:
    def __init__(self, directory, exit_stack):
        self.directory, self._exit_stack = directory, exit_stack
        self.env = create_tls_settings(directory / "tls")
        path = directory / "scheduler.json"
        options = ["--protocol", "tls", "--port", "0", "--scheduler-file", path]
        self.scheduler = self._start_dask("scheduler", {}, "scheduler", *options)
        wait_until(lambda: path.exists() and path.read_text().endswith("}"))
        self.address = json.loads(path.read_text())["address"]

    def start_worker(self, name, env=None, threads=1):
        options = ["--name", name, "--no-nanny", "--nthreads", threads, "--local-directory", "."]
        worker = self._start_dask(name, env or {}, "worker", self.address, *options)
        wait_until(lambda: "Registered to" in self.read_log(name))
        return worker

    def read_log(self, name):
        return (self.directory / name / "log").read_text()

    def run_change(self, *options, env=None):
        env = self.env | (env or {})
        return mini.run_change(self.directory, *options, "--scheduler", self.address, env=env)

    def start_run(self, *options, env=None):
        """Start `kxlab run` in the background. Pass the returned process to `wait_for_run`."""
        options = (*options, "--scheduler", self.address)
        return self.start_local_run("client", *options, env=self.env | (env or {}))

    def start_local_run(self, name, *options, env=None):
        command = mini.build_command("run", *options, "--out", "out")
        # A shell starts a background pytest with SIGINT ignored.
        return self._start_process(name, env or {}, ["env", "--default-signal=INT", *command])

    def wait_for_run(self, client, name="client"):
        status = client.wait(120)
        print(self.read_log(name))
        return status, load_result(self.directory / name / "out")

    def _start_dask(self, name, env, *arguments):
        command = [sys.executable, "-m", "dask", *arguments, *_LOOPBACK_OPTIONS]
        return self._start_process(name, self.env | env, command)

    def _start_process(self, name, env, command):
        (home := self.directory / name).mkdir(exist_ok=True)
        with (home / "log").open("w") as log:
            process = psutil.Popen(
                list(map(str, command)),
                cwd=home,
                env=mini.build_environment(home, env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._exit_stack.callback(_kill_process, process)
        return process


def _kill_process(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()
    process.wait()


@contextmanager
def start_cluster(directory):
    with ExitStack() as exit_stack:
        yield DaskCluster(directory, exit_stack)


def find_paused_builds(parent):
    """Return the descendants of `parent` that are blocked in PAUSE_BUILD."""
    sleep_processes = []
    with suppress(psutil.NoSuchProcess):
        sleep_processes += [
            child for child in parent.children(recursive=True) if child.name() == "sleep"
        ]
    return sleep_processes


def resume_builds(parent, client):
    """Resume each paused build under `parent`, until the `client` process exits."""

    def resume_and_poll():
        for sleep in find_paused_builds(parent):
            with suppress(psutil.NoSuchProcess):
                sleep.send_signal(signal.SIGTERM)
        return client.poll() is not None

    wait_until(resume_and_poll)


def wait_for_exit(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return wait_until(lambda: not any(map(is_alive, processes)))


def normalize_result(result):
    """Return `result` as builtins, without durations, directories and replay commands."""

    def remove_volatile_fields(value):
        if isinstance(value, dict):
            return {
                k: remove_volatile_fields(v)
                for k, v in value.items()
                if k not in ("seconds", "folder", "replay")
            }
        return (
            [remove_volatile_fields(item) for item in value]
            if isinstance(value, list | tuple)
            else value
        )

    return remove_volatile_fields(msgspec.to_builtins(result))


def list_log_files(output_directory):
    return {os.fspath(path.relative_to(output_directory)) for path in output_directory.glob("*/*")}
