"""A GitHub on loopback, for the real `gh` and `git`. They use it as their proxy for every host.

`gh` speaks plain HTTP to the host github.localhost. The replies follow the GraphQL reference at
https://docs.github.com/graphql, and git's requests go to `git http-backend`.
"""

import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

HOST = "github.localhost"
TOKEN = "dummy-token"
MAX_TITLE_CHARS, MAX_BODY_CHARS = 256, 65536


class GraphQLError(Exception):
    pass


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if url.hostname == HOST:
            self._serve_git(url, body)
        elif (url.hostname, url.path) != (f"api.{HOST}", "/graphql"):
            self._send_json(404, {"message": "Not Found"})
        elif self.headers["Authorization"] != f"token {TOKEN}":
            self._send_json(401, {"message": "Bad credentials"})
        else:
            self._send_json(*self.server.execute_query(**json.loads(body)))

    do_GET = do_POST

    def _serve_git(self, url, body):
        environ = {
            "GIT_PROJECT_ROOT": str(self.server.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "tester",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": url.path,
            "QUERY_STRING": url.query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        output = subprocess.check_output(["git", "http-backend"], input=body, env=environ)
        self.wfile.write(b"HTTP/1.0 200 OK\r\n" + output)

    def _send_json(self, status, document):
        self.send_response(status)
        self.send_header("Content-Type", "application/json; charset=utf-8")
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def log_message(self, *_):
        pass


class MockGitHub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.pull_requests = []
        self.create_request_count = 0
        self.on_created = lambda: 200  # runs before the response, and returns its status
        proxy = f"http://127.0.0.1:{self.server_port}"
        self.variables = {
            "GH_HOST": HOST,
            "GH_TOKEN": TOKEN,
            "GH_REPO": "",
            "GH_CONFIG_DIR": str(root / "config"),
            "XDG_CACHE_HOME": str(root / "cache"),
            "XDG_STATE_HOME": str(root / "state"),
            "GH_TELEMETRY": "false",
            **dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), proxy),
            **dict.fromkeys(("no_proxy", "NO_PROXY"), ""),
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A test may kill a client that waits for its response."""

    def create_repository(self, owner):
        """Return the URL of a new, empty repository."""
        subprocess.check_call(["git", "init", "-qb", "main", "--bare", self.get_path(owner)])
        return f"http://{HOST}/{owner}/app.git"

    def get_path(self, owner):
        return self.root / owner / "app.git"

    def execute_query(self, query, variables=None):
        """Return the HTTP status and the response."""
        try:
            match re.search(r"(?:query|mutation) (\w+)", query)[1]:
                case "RepositoryInfo":
                    return 200, {"data": {"repository": self._get_repository(variables["owner"])}}
                case "PullRequestList" | "PullRequestForBranch":
                    return 200, {"data": {"repository": self._list_pull_requests(variables)}}
                case "PullRequestCreate":
                    created = self._create_pull_request(variables["input"])
                    result = {"pullRequest": {name: created[name] for name in ("id", "url")}}
                    return self.on_created(), {"data": {"createPullRequest": result}}
            raise GraphQLError(f"The mock has no reply to {query}")
        except GraphQLError as error:
            return 200, {"data": None, "errors": [{"type": "UNPROCESSABLE", "message": str(error)}]}

    def _get_repository(self, owner):
        return {
            "id": owner,
            "name": "app",
            "owner": {"id": owner, "login": owner},
            "viewerPermission": "WRITE",
            "defaultBranchRef": {"name": "main"},
            "parent": None,
        }

    def _list_pull_requests(self, variables):
        branch = variables.get("headBranch") or variables["headRefName"]
        states = variables.get("state") or variables.get("states")
        nodes = [
            item
            for item in reversed(self.pull_requests)
            if (item["repositoryId"], item["headRefName"]) == (variables["owner"], branch)
            and (not states or item["state"] in states)
        ]
        page = {"totalCount": len(nodes), "nodes": nodes, "pageInfo": {"hasNextPage": False}}
        return {"pullRequests": page, "defaultBranchRef": {"name": "main"}}

    def _create_pull_request(self, fields):
        self.create_request_count += 1
        base_owner, number = fields["repositoryId"], len(self.pull_requests) + 1
        owner, _, branch = fields["headRefName"].rpartition(":")
        owner = owner or base_owner
        if not self._read_branch(base_owner, fields["baseRefName"]):
            raise GraphQLError("Base ref must be a branch")
        if not (head := self._read_branch(owner, branch)):
            raise GraphQLError("Head ref must be a branch")
        if len(fields["body"]) > MAX_BODY_CHARS:
            raise GraphQLError(f"Body is too long (maximum is {MAX_BODY_CHARS} characters)")
        if not 0 < len(fields["title"]) <= MAX_TITLE_CHARS:
            raise GraphQLError(f"Title is too long (maximum is {MAX_TITLE_CHARS} characters)")
        identity = {
            "state": "OPEN",
            "headRefName": branch,
            "headRepositoryOwner": {"id": owner, "login": owner},
        }
        if any(identity.items() <= item.items() for item in self.pull_requests):
            raise GraphQLError(f"A pull request already exists for {owner}:{branch}.")
        created = fields | identity
        created |= {
            "id": f"PR_{number}",
            "number": number,
            "url": f"http://{HOST}/{base_owner}/app/pull/{number}",
            "headRefOid": head,
            "isCrossRepository": owner != base_owner,
        }
        self.pull_requests.append(created)
        return created

    def _read_branch(self, owner, branch):
        command = ["git", "-C", self.get_path(owner), "show-ref", "--hash", f"refs/heads/{branch}"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
