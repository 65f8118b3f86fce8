"""A fake GitHub: a git repository, and the API endpoints that the gate uses, on loopback."""

import itertools
import json
import os
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

READ_TOKEN, WRITE_TOKEN = "read-token", "write-token"
BOT = {"id": 1, "login": "github-actions[bot]", "type": "Bot"}
AUTHOR = {"id": 2, "login": "author", "type": "User"}
MAINTAINER = {"id": 3, "login": "maintainer", "type": "User"}
TRIAGER = {"id": 4, "login": "triager", "type": "User"}
PERMISSIONS = {"author": "write", "maintainer": "write", "triager": "read", BOT["login"]: "write"}
BASE_REPOSITORY = {"id": 10, "owner": MAINTAINER, "default_branch": "main"}
FORK_REPOSITORY = {"id": 11, "owner": AUTHOR}

# Excludes inherited GITHUB_* variables, because the tests themselves may run in CI.
MINIMAL_ENV = {
    "PATH": os.environ["PATH"],
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
}


def run_git(directory, *args):
    identity_options = ["-c", "user.name=kxlab tests", "-c", "user.email=tests@example.org"]
    command = ["git", "-C", directory, *identity_options, *args]
    return subprocess.run(
        command, env=MINIMAL_ENV, check=True, stdout=subprocess.PIPE, text=True
    ).stdout.strip()


class ApiServer(HTTPServer):
    """Responds with `route_request("METHOD PATH", query, body)`. PATH lacks `path_prefix`."""

    def __init__(self, path_prefix, route_request):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.path_prefix, self.route_request = path_prefix, route_request
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class FakeGitHub:
    def __init__(self, origin):
        """`origin` holds the files of the first commit on main."""
        self.origin = origin
        origin.mkdir(exist_ok=True)
        run_git(origin, "init", "--quiet")
        run_git(origin, "checkout", "--quiet", "-B", "main")
        self.pulls, self.runs, self.events, self.comments = [], [], {}, []
        self.commit_files("main", {})
        self._clock = itertools.count(1)
        self._server = ApiServer("/repos/maintainer/linux/", self.route_request)
        self.env = {"GITHUB_API_URL": self._server.url, "GITHUB_REPOSITORY": "maintainer/linux"}

    def close(self):
        self._server.close()

    def generate_timestamp(self):
        return "2025-01-01T00:{:02}:{:02}Z".format(*divmod(next(self._clock), 60))

    def switch_branch(self, branch):
        if branch != "main" and not run_git(self.origin, "branch", "--list", branch):
            run_git(self.origin, "branch", branch, "main")
        if run_git(self.origin, "branch", "--show-current") != branch:
            run_git(self.origin, "checkout", "--quiet", branch)

    def commit_files(self, branch, files, message=""):
        """Commit `files` to `branch`, which is created from main if it does not exist."""
        self.switch_branch(branch)
        for name, text in files.items():
            (self.origin / name).write_text(text)
        run_git(self.origin, "add", "--all", "--force")
        message = message or f"Work on {branch}"
        run_git(self.origin, "commit", "--quiet", "--allow-empty", "--message", message)
        head = run_git(self.origin, "rev-parse", "HEAD")
        for pull in self.pulls:
            if pull["head"]["ref"] == branch:
                pull["head"]["sha"] = head
        return head

    def open_pull_request(self, branch):
        pull = {
            "number": len(self.pulls) + 1,
            "user": AUTHOR,
            "head": {
                "ref": branch,
                "sha": run_git(self.origin, "rev-parse", branch),
                "repo": FORK_REPOSITORY,
            },
            "base": {"ref": "main", "sha": run_git(self.origin, "merge-base", "main", branch)},
            "labels": [],
        }
        self.pulls.append(pull)
        return pull

    def create_merge_commit(self, pull):
        parents = ["main", pull["head"]["sha"]]
        tree = run_git(self.origin, "merge-tree", "--write-tree", *parents)
        commit = run_git(
            self.origin, "commit-tree", tree, *(f"-p{p}" for p in parents), "-m", "Merge"
        )
        run_git(self.origin, "update-ref", f"refs/pull/{pull['number']}/merge", commit)
        return commit

    def check_out_commit(self, directory, commit, depth=1):
        run_git(self.origin, "init", "--quiet", directory)
        run_git(directory, "remote", "add", "origin", self.origin.as_uri())
        run_git(
            directory,
            "fetch",
            "--quiet",
            *([f"--depth={depth}"] if depth else []),
            "origin",
            commit,
        )
        run_git(directory, "checkout", "--quiet", commit)
        return directory

    def check_out_submodules(self, directory, depth):
        update = "submodule", "update", "--quiet", "--init", "--recursive", f"--depth={depth}"
        run_git(directory, "-c", "protocol.file.allow=always", *update)

    def add_label_event(self, pull, actor, name="kxlab-accept-growth", event="labeled"):
        pull["labels"] = [{"name": name}]
        entry = {
            "event": event,
            "actor": actor,
            "label": {"name": name},
            "created_at": self.generate_timestamp(),
        }
        self.events.setdefault(pull["number"], []).append(entry)

    def start_run(self, pull):
        run = {
            "id": len(self.runs) + 1,
            "event": "pull_request",
            "head_sha": pull["head"]["sha"],
            "head_branch": pull["head"]["ref"],
            "head_repository": pull["head"]["repo"],
            "created_at": self.generate_timestamp(),
            "html_url": f"https://example.org/runs/{len(self.runs) + 1}",
        }
        self.runs.append(run)
        return run

    def add_comment(self, number, user, body):
        comment = {"id": len(self.comments), "on": number, "user": user, "body": body}
        comment["created_at"] = comment["updated_at"] = self.generate_timestamp()
        self.comments.append(comment)
        return comment

    def list_changed_files(self, pull):
        revisions = f"main...{pull['head']['sha']}"
        names = run_git(self.origin, "diff", "--name-only", revisions).splitlines()
        diffs = {name: run_git(self.origin, "diff", revisions, "--", name) for name in names}
        return [
            {"filename": name, "patch": diff[diff.find("@@") :]} for name, diff in diffs.items()
        ]

    def get_bot_comments(self, pull):
        return [c["body"] for c in self.comments if c["on"] == pull["number"] and c["user"] is BOT]

    def route_request(self, request, query, body):
        def get_page(items):
            page_size = int(query.get("per_page", 30))
            return items[(int(query.get("page", 1)) - 1) * page_size :][:page_size]

        number = int(match[0]) if (match := re.search(r"\d+", request)) else None
        match re.sub(r"\d+", "N", request).split("/"):
            case ["GET pulls"]:
                return get_page(
                    [p for p in self.pulls if f"author:{p['head']['ref']}" == query["head"]]
                )
            case ["GET pulls", "N"]:
                return self.pulls[number - 1]
            case ["GET pulls", "N", "files"]:
                return get_page(self.list_changed_files(self.pulls[number - 1]))
            case ["GET issues", "N", "events"]:
                return get_page(self.events.get(number, []))
            case ["GET issues", "N", "comments"]:
                return get_page([comment for comment in self.comments if comment["on"] == number])
            case ["GET collaborators", login, "permission"]:
                return {"permission": PERMISSIONS[login]}
            case ["GET actions", "runs"]:
                runs = [run for run in self.runs if run["head_branch"] == query["branch"]]
                return {"workflow_runs": get_page(runs[::-1])}
            case ["POST issues", "N", "comments"]:
                self.add_comment(number, BOT, body["body"])
                return {}
            case ["PATCH issues", "comments", "N"]:
                self.comments[number]["body"] = body["body"]
                return {}
        return None


class _Handler(BaseHTTPRequestHandler):
    def _handle_request(self):
        url = urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        tokens = (READ_TOKEN, WRITE_TOKEN) if self.command == "GET" else (WRITE_TOKEN,)
        if self.headers["Authorization"] not in [f"Bearer {token}" for token in tokens]:
            return self.send_error(403)
        if len(body.get("body", "")) > 65_536:
            return self.send_error(422)
        request = f"{self.command} {url.path.removeprefix(self.server.path_prefix)}"
        response = self.server.route_request(request, dict(parse_qsl(url.query)), body)
        if response is None:
            return self.send_error(404)
        self.send_response(200)
        self.end_headers()
        return self.wfile.write(json.dumps(response).encode())

    do_GET = do_POST = do_PATCH = _handle_request

    def log_message(self, *_):
        pass
