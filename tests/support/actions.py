"""Runs the gate's workflow YAML: `run` steps in bash, and fakes of the third-party actions.

`ci/just` is a stub that runs this environment's kxlab and installs nothing.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from fnmatch import fnmatch
from pathlib import Path
from urllib.parse import unquote

import yaml

from support.github import BASE_REPOSITORY, MINIMAL_ENV, READ_TOKEN, WRITE_TOKEN, run_git

MAIN_REF = "refs/heads/main"
REPOSITORY_ROOT = Path(__file__).parents[2]
JUST_STUB = f"""#!/bin/sh
case $1 in
kxlab) shift; exec {shlex.quote(sys.executable)} -m kxlab "$@" ;;
setup) echo "installed: $*" ;;
*) exit 64 ;;
esac
"""


def load_yaml(path):
    return yaml.safe_load((REPOSITORY_ROOT / path).read_text())


def install_kxlab(directory):
    (directory / "ci").mkdir(parents=True)
    (directory / "ci/just").write_text(JUST_STUB)
    (directory / "ci/just").chmod(0o755)
    shutil.copy(REPOSITORY_ROOT / "action.yml", directory)


def evaluate_expression(expression, context):
    """Evaluate the subset of Actions expressions that the gate uses. Other syntax raises."""
    if "&&" in expression:
        return all(evaluate_expression(part.strip(), context) for part in expression.split("&&"))
    if match := re.fullmatch(r"(\S+) ([=!])= (\S+)", expression):
        left, right = (evaluate_expression(match[index], context) for index in (1, 3))
        return (left == right) == (match[2] == "=")
    if match := re.fullmatch(r"'(.*)'", expression):
        return match[1]
    if match := re.fullmatch(r"fromJSON\((.*)\)", expression):
        return json.loads(evaluate_expression(match[1], context))
    if expression == "always()":
        return True
    for name in expression.split("."):
        context = context[name]
    return context


def expand_expressions(value, context):
    if isinstance(value, dict):
        return {name: expand_expressions(item, context) for name, item in value.items()}
    return re.sub(
        r"\$\{\{ (.*?) \}\}", lambda m: str(evaluate_expression(m[1], context)), str(value)
    )


def remove_suspended_lines(output):
    """Return the part of `output` in which a runner executes workflow commands."""
    return re.sub(r"(?ms)^::stop-commands::(\w+)$.*?^::\1::$", "", output)


def parse_annotations(output):
    """Return the level, message and properties of each annotation that a runner would create."""
    output = remove_suspended_lines(output)
    annotations = []
    for level, fields, message in re.findall(r"(?m)^ *::(error|warning) ?(.*?)::(.*)", output):
        properties = {name: unquote(value) for name, value in re.findall(r"(\w+)=([^,]*)", fields)}
        annotations.append({"level": level, "message": unquote(message), **properties})
    return annotations


def get_input_defaults(inputs):
    return {name: spec["default"] for name, spec in inputs.items()}


class FakeActions:
    """The runners, caches and artifacts of one repository."""

    def __init__(self, github, directory, env=None):
        self.github, self.directory, self.env = github, directory, env or {}
        self.caches = {}  # tar files by ref and key, oldest first
        self.artifacts = {}  # directories by run id and name
        self.lost_shards = set()

    def run_pull_request(self, pull, jobs=None):
        """Run the gate workflow, then the comment workflow. Return the gate's jobs by name."""
        run = self.github.start_run(pull)
        run["merge_commit"] = self.github.create_merge_commit(pull)
        return self._run_attempt(pull, run, jobs)

    def rerun_verdict(self, pull):
        """Repeat only the failed job of the last run, as "Re-run failed jobs" does."""
        jobs = {"verdict": load_yaml(".github/workflows/gate.yml")["jobs"]["verdict"]}
        return self._run_attempt(pull, self.github.runs[-1], jobs)

    def _run_attempt(self, pull, run, jobs):
        event = {"pull_request": pull, "repository": BASE_REPOSITORY}
        ref = f"refs/pull/{pull['number']}/merge"
        gate_jobs = self.run_workflow(
            "kxlab.yml", "pull_request", event, run["merge_commit"], run["id"], jobs, ref
        )
        run["conclusion"] = "success" if all(job.ok for job in gate_jobs.values()) else "failure"
        comment_jobs = self.run_workflow("kxlab-comment.yml", "workflow_run", {"workflow_run": run})
        assert comment_jobs["comment"].ok, comment_jobs["comment"].log
        return gate_jobs

    def run_push(self):
        """Run the gate for the tip of main."""
        commit = run_git(self.github.origin, "rev-parse", "main")
        run = self._start_branch_run("push")
        return self.run_workflow(
            "kxlab.yml", "push", {"repository": BASE_REPOSITORY}, commit, run["id"]
        )

    def run_merge_group(self, pull):
        base = run_git(self.github.origin, "rev-parse", "main")
        ref = f"refs/heads/gh-readonly-queue/main/pr-{pull['number']}-{base}"
        event = {"merge_group": {"base_sha": base, "head_ref": ref}, "repository": BASE_REPOSITORY}
        commit, run = self.github.create_merge_commit(pull), self._start_branch_run("merge_group")
        return self.run_workflow("kxlab.yml", "merge_group", event, commit, run["id"], ref=ref)

    def _start_branch_run(self, event_name):
        run = self.github.start_run({"head": {"sha": "", "ref": "main", "repo": BASE_REPOSITORY}})
        run["event"] = event_name
        return run

    def get_last_artifact(self, name):
        return self.artifacts[self.github.runs[-1]["id"], name]

    def run_workflow(self, caller, event_name, event, commit="", run_id=0, jobs=None, ref=MAIN_REF):
        """Run `jobs`, or by default the jobs of the workflow that ci/gate/`caller` calls."""
        [call] = load_yaml(f"ci/gate/{caller}")["jobs"].values()
        assert event_name in load_yaml(f"ci/gate/{caller}")[True]  # YAML reads `on` as true
        workflow = load_yaml(re.fullmatch(r"OWNER/kxlab/(.*)@\w+", call["uses"])[1])
        context = {
            "inputs": get_input_defaults(workflow[True]["workflow_call"]["inputs"]),
            "github": {
                "event_name": event_name,
                "event": event,
                "sha": commit,
                "ref": ref,
                "run_id": run_id,
            },
            "job": {"workflow_repository": "kxlab", "workflow_sha": "own"},
            "needs": {},
        }
        completed_jobs = {}
        for key, spec in (jobs or workflow["jobs"]).items():
            assert spec["permissions"].items() <= call["permissions"].items()
            if spec.get("if") != "always()" and not all(job.ok for job in completed_jobs.values()):
                continue
            matrix = spec.get("strategy", {}).get("matrix", {}).get("arch")
            for arch in evaluate_expression(matrix.strip("${ }"), context) if matrix else [None]:
                if arch not in self.lost_shards:
                    completed_jobs[arch or key] = job = WorkflowJob(
                        self, spec, {**context, "matrix": {"arch": arch}}
                    )
                    context["needs"][key] = {"outputs": job.outputs}
        return completed_jobs


class WorkflowJob:
    def __init__(self, actions, spec, context):
        self.actions, self.log, self.status = actions, "", 0
        self.restored_cache_keys, self.annotations = [], []
        # Each job starts in an empty runner directory, at the same path.
        runner_directory = actions.directory / "runner"
        shutil.rmtree(runner_directory, ignore_errors=True)
        self.workspace, self.temp_directory = runner_directory / "work", runner_directory / "temp"
        self.workspace.mkdir(parents=True)
        self.temp_directory.mkdir()
        github = context["github"]
        (self.temp_directory / "event").write_text(json.dumps(github["event"]))
        (self.temp_directory / "summary").touch()
        self.env = {
            **MINIMAL_ENV,
            **actions.github.env,
            **actions.env,
            "GITHUB_ACTIONS": "true",
            "HOME": str(runner_directory),
            "RUNNER_TEMP": str(self.temp_directory),
            "GITHUB_EVENT_NAME": github["event_name"],
            "GITHUB_EVENT_PATH": str(self.temp_directory / "event"),
            "GITHUB_OUTPUT": str(self.temp_directory / "output"),
            "GITHUB_STEP_SUMMARY": str(self.temp_directory / "summary"),
        }
        can_write = spec["permissions"].get("pull-requests") == "write"
        token = WRITE_TOKEN if can_write and github["event_name"] != "pull_request" else READ_TOKEN
        runner = {"temp": self.temp_directory, "environment": "self-hosted"}
        self.context = {**context, "github": {**github, "token": token}, "runner": runner}
        final_context = self._run_steps(spec["steps"], self.context)
        self.outputs = expand_expressions(spec.get("outputs", {}), final_context) if self.ok else {}
        self.summary = (self.temp_directory / "summary").read_text()

    @property
    def ok(self):
        return self.status == 0

    def _run_steps(self, steps, context):
        # Every output of a skipped step is empty.
        context = {
            **context,
            "steps": {step.get("id"): {"outputs": defaultdict(str)} for step in steps},
        }
        for step in steps:
            condition = step.get("if", "")
            if (self.ok or "always()" in condition) and evaluate_expression(
                condition or "always()", context
            ):
                (self.temp_directory / "output").write_text("")
                status = self._run_step(step, context)
                if status and not step.get("continue-on-error"):
                    self.status = status
                output_text = (self.temp_directory / "output").read_text()
                assignments = re.findall(
                    r"^(\S+)<<(\w+)\n(.*?)\n\2$", output_text, re.MULTILINE | re.DOTALL
                )
                context["steps"][step.get("id")] = {"outputs": {k: v for k, _, v in assignments}}
        return context

    def _run_step(self, step, context):
        if "run" in step:
            completed = subprocess.run(
                ["bash", "-eo", "pipefail", "-c", step["run"]],
                cwd=self.workspace,
                env={**self.env, **expand_expressions(step.get("env", {}), context)},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            self.log += completed.stdout
            self.annotations += parse_annotations(completed.stdout)
            return completed.returncode
        action_inputs = expand_expressions(step.get("with", {}), context)
        if step["uses"].startswith("./"):
            directory = self.workspace / step["uses"]
            action = load_yaml(directory / "action.yml")
            assert action_inputs.keys() <= action["inputs"].keys()
            self.env["GITHUB_ACTION_PATH"] = str(directory)
            inputs = (
                expand_expressions(get_input_defaults(action["inputs"]), context) | action_inputs
            )
            self._run_steps(action["runs"]["steps"], {**context, "inputs": inputs})
            return self.status
        name = re.fullmatch(r"(?:actions|mamba-org)/(.*)@[0-9a-f]{40}", step["uses"])[1]
        return getattr(self, f"_run_{re.sub('[-/]', '_', name)}")(action_inputs)

    def _run_checkout(self, action_inputs):
        directory = self.workspace / action_inputs["path"]
        if action_inputs.get("repository") == "kxlab":
            install_kxlab(directory)
        else:
            depth = int(action_inputs.get("fetch-depth", 1))
            self.actions.github.check_out_commit(directory, self.context["github"]["sha"], depth)
            if action_inputs.get("submodules") == "recursive":
                self.actions.github.check_out_submodules(directory, depth)

    def _run_setup_micromamba(self, action_inputs):
        """A no-op: GCC 16 is already installed on the test host."""

    def _run_cache_restore(self, action_inputs):
        key, archive = self._find_cache(action_inputs) or ("", None)
        (self.temp_directory / "output").write_text(f"cache-matched-key<<END\n{key}\nEND\n")
        if archive:
            self.restored_cache_keys.append(key)
            Path(action_inputs["path"]).mkdir(parents=True, exist_ok=True)
            subprocess.run(["tar", "-xf", archive, "-C", action_inputs["path"]], check=True)

    def _find_cache(self, action_inputs):
        """Every key is tried in the run's own ref before any is tried in the default branch."""
        for scope in (self.context["github"]["ref"], MAIN_REF):
            for prefix in (action_inputs["key"], *action_inputs["restore-keys"].splitlines()):
                for (ref, key), archive in reversed(self.actions.caches.items()):
                    if ref == scope and key.startswith(prefix):
                        return key, archive
        return None

    def _run_cache_save(self, action_inputs):
        name = self.context["github"]["ref"], action_inputs["key"]
        assert name not in self.actions.caches, "a cache cannot be replaced"
        archive = Path(tempfile.mkdtemp(dir=self.actions.directory), "cache.tar")
        command = ["tar", "--posix", "-cf", archive, "-C", action_inputs["path"], "."]
        subprocess.run(command, check=True)
        self.actions.caches[name] = archive

    def _run_upload_artifact(self, action_inputs):
        if Path(action_inputs["path"]).exists():
            key = self.context["github"]["run_id"], action_inputs["name"]
            self.actions.artifacts[key] = self._copy_to_storage(action_inputs["path"])

    def _run_download_artifact(self, action_inputs):
        run_id = int(action_inputs.get("run-id", self.context["github"]["run_id"]))
        matching_artifacts = {
            name: stored_path
            for (artifact_run_id, name), stored_path in self.actions.artifacts.items()
            if artifact_run_id == run_id
            and fnmatch(name, action_inputs.get("name") or action_inputs["pattern"])
        }
        for name, stored_path in matching_artifacts.items():
            flat = len(matching_artifacts) == 1 or action_inputs.get("merge-multiple") == "True"
            shutil.copytree(
                stored_path, Path(action_inputs["path"], "" if flat else name), dirs_exist_ok=True
            )
        return int("name" in action_inputs and not matching_artifacts)

    def _copy_to_storage(self, path):
        storage_directory = tempfile.mkdtemp(dir=self.actions.directory)
        return Path(shutil.copytree(path, storage_directory, symlinks=True, dirs_exist_ok=True))
