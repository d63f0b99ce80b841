"""A stand-in for the Hugging Face Hub on 127.0.0.1, and a fixture that points the real client at it."""

import base64
import hashlib
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub
import pytest
import yaml
from huggingface_hub import constants
from huggingface_hub.utils import _http

USER, ORG = "ada", "mlx-lab"
WRITE_TOKEN, READ_TOKEN = "hf_standInWriteToken", "hf_standInReadToken"
PART_BYTES = 200_000

_REPO = r"(?P<repo>[^/]+/[^/]+)"
_ROUTES = {
    "whoami": "GET /api/whoami-v2",
    "create": "POST /api/repos/create",
    "validate": "POST /api/validate-yaml",
    "auth_check": f"GET /api/models/{_REPO}/auth-check/write",
    "settings": f"PUT /api/models/{_REPO}/settings",
    "discussions": f"GET /api/models/{_REPO}/discussions",
    "info": f"GET /api/models/{_REPO}(/revision/(?P<revision>.+))?",
    "tree": f"GET /api/models/{_REPO}/tree/(?P<revision>[^/]+)(/(?P<folder>.*))?",
    "preupload": f"POST /api/models/{_REPO}/preupload/(?P<revision>.+)",
    "commit": f"POST /api/models/{_REPO}/commit/(?P<revision>.+)",
    "batch": rf"POST /{_REPO}\.git/info/lfs/objects/batch",
    "put": r"PUT /lfs/(?P<oid>\w+)(/(?P<part>\d+))?",
    "verify": "POST /lfs/verify",
    "complete": r"POST /lfs/(?P<oid>\w+)",
    "head": f"HEAD /{_REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)",
    "download": f"GET /{_REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)",
}


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def _blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _is_lfs(name):
    return name.endswith((".safetensors", ".bin", ".model", ".png", ".gguf"))


def _file_id(name, content):
    return sha256(content) if _is_lfs(name) else _blob_id(content)


class Reply(NamedTuple):
    body: object
    status: int = 200
    headers: dict | None = None


class Refusal(Exception):
    def __init__(self, status, code="", headers=None):
        headers = {"X-Error-Code": code, **(headers or {})}
        self.reply = Reply({"error": code or f"Status {status}"}, status, headers)


@dataclass
class Request:
    step: str
    """A key of `_ROUTES`."""
    path: str
    query: dict
    headers: dict
    body: bytes = field(repr=False)
    sent: int = 0
    """Bytes of the reply's body."""

    @property
    def token(self):
        return self.headers.get("authorization", "").removeprefix("Bearer ")


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    card_data: dict | None = None
    commits: dict = field(default_factory=dict)
    """The files of each commit, oldest first."""
    refs: dict = field(default_factory=dict)
    pull_requests: list = field(default_factory=list)
    """Their titles."""
    corrupt: set = field(default_factory=set)
    """Files that download with the right size and a wrong last byte."""

    @property
    def sha(self):
        return self.refs["main"]

    @property
    def files(self):
        return self.commits[self.sha]

    def commit(self, files, ref="main"):
        ids = sorted((name, sha256(content)) for name, content in files.items())
        self.refs[ref] = hashlib.sha1(repr((len(self.commits), ids)).encode()).hexdigest()
        self.commits[self.refs[ref]] = files
        return self.refs[ref]

    def resolve(self, revision):
        sha = self.refs.get(revision or "main", revision)
        if sha not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return sha


class Hub:
    def __init__(self):
        self.repos, self.blobs, self.requests = {}, {}, []
        self.tokens = {WRITE_TOKEN: {"role": "write"}, READ_TOKEN: {"role": "read"}}
        self._parts, self._faults, self._lock = {}, {}, threading.RLock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def serve(self, repo_id, folder, **settings):
        """Make a folder the next commit of a repo. `settings` are fields of a new Repo."""
        repo = self.repos.setdefault(repo_id, Repo(**settings))
        files = (file for file in sorted(folder.rglob("*")) if file.is_file())
        repo.commit({file.relative_to(folder).as_posix(): file.read_bytes() for file in files})
        return repo

    def fail(self, step, how, *, times=1, after=0):
        """Spoil a step's next requests, once `after` of them have gone well.

        `how` is a status; "drop", to hang up; "lost", to do the work and hang up; or a function that is
        called as the request arrives, and returns one of those or None.
        """
        self._faults[step] = [None] * after + [how] * times

    def settle(self):
        """Wait for the request that is being worked on."""
        with self._lock:
            pass

    def seen(self, *steps):
        return [request for request in self.requests if request.step in steps]

    def answer(self, method, target, headers, body):
        """None means that the connection is dropped."""
        url = urlsplit(target)
        matches = ((step, re.fullmatch(route, f"{method} {url.path}")) for step, route in _ROUTES.items())
        step, match = next(((step, match) for step, match in matches if match), ("unknown", None))
        request = Request(step, unquote(url.path), parse_qs(url.query), headers, body)
        with self._lock:
            self.requests.append(request)
            fault = self._faults[step].pop(0) if self._faults.get(step) else None
            try:
                fault = fault() if callable(fault) else fault
                if fault == "drop":
                    return None
                if isinstance(fault, int) or not match:
                    raise Refusal(fault or 404)
                parts = {key: unquote(value) for key, value in match.groupdict().items() if value}
                reply = getattr(self, f"_{step}")(request, **parts)
            except Refusal as refusal:
                reply = refusal.reply
        if not isinstance(reply.body, bytes):
            reply = reply._replace(body=json.dumps(reply.body).encode())
        request.sent = 0 if method == "HEAD" else len(reply.body)
        return None if fault == "lost" else reply

    def _readable(self, request, repo_id):
        repo = self.repos.get(repo_id)
        is_member = request.token in self.tokens and repo_id.split("/")[0] in (USER, ORG)
        if repo is None or (repo.private and not is_member):
            raise Refusal(404 if request.token in self.tokens else 401, "RepoNotFound")
        return repo

    def _require_write(self, request, repo_id):
        if request.token not in self.tokens:
            raise Refusal(401)
        if self.tokens[request.token]["role"] == "read" or repo_id.split("/")[0] not in (USER, ORG):
            raise Refusal(403)

    def _whoami(self, request):
        if request.token not in self.tokens:
            raise Refusal(401)
        orgs = [{"name": ORG, "roleInOrg": "write"}, {"name": "read-only-org", "roleInOrg": "read"}]
        return Reply({"name": USER, "orgs": orgs, "auth": {"accessToken": self.tokens[request.token]}})

    def _auth_check(self, request, repo):
        self._readable(request, repo)
        self._require_write(request, repo)
        return Reply({})

    def _create(self, request):
        asked = json.loads(request.body)
        repo_id = f"{asked['organization'] or USER}/{asked['name']}"
        self._require_write(request, repo_id)
        exists = repo_id in self.repos
        if not exists:
            self.repos[repo_id] = Repo(private=asked.get("visibility") == "private")
            self.repos[repo_id].commit({".gitattributes": b"*.safetensors filter=lfs\n"})
        return Reply({"url": f"{self.url}/{repo_id}"}, 409 if exists else 200)

    def _validate(self, request):
        header = re.match(r"---\n(.*?)\n---\n", json.loads(request.body)["content"], re.DOTALL)
        data = yaml.safe_load(header[1]) if header else {}
        errors = []
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(data.get("base_model", "absent"))):
            errors.append({"message": '"base_model" is not a Hub id'})
        if data.get("license") == "other" and not (data.get("license_name") and data.get("license_link")):
            errors.append({"message": '"license_name" and "license_link" are required'})
        return Reply({"errors": errors, "warnings": []}, 400 if errors else 200)

    def _info(self, request, repo, revision=None):
        found = self._readable(request, repo)
        sha = found.resolve(revision)
        siblings = [{"rfilename": name} for name in found.commits[sha]]
        facts = {"private": found.private, "gated": found.gated and "manual", "cardData": found.card_data}
        return Reply({"id": repo, "sha": sha, "siblings": siblings, **facts})

    def _settings(self, request, repo):
        self._require_write(request, repo)
        self._readable(request, repo).private = json.loads(request.body)["visibility"] == "private"
        return Reply({})

    def _discussions(self, request, repo):
        common = {"status": "open", "isPullRequest": True, "author": {"name": USER}}
        common |= {"createdAt": "2026-01-01T00:00:00.000Z", "repo": {"name": repo, "type": "model"}}
        titles = self._readable(request, repo).pull_requests
        found = [common | {"num": number, "title": title} for number, title in enumerate(titles, 1)]
        return Reply({"count": len(found), "start": 0, "discussions": found})

    def _tree(self, request, repo, revision, folder=""):
        found = self._readable(request, repo)
        entries = []
        for name, content in found.commits[found.resolve(revision)].items():
            entry = {"type": "file", "path": name, "size": len(content), "oid": _blob_id(content)}
            if _is_lfs(name):
                entry["oid"] = _blob_id(sha256(content).encode())
                entry["lfs"] = {"oid": sha256(content), "size": len(content), "pointerSize": 134}
            entries.append(entry)
        return Reply([entry for entry in entries if entry["path"].startswith(folder)])

    def _download(self, request, repo, revision, name):
        found = self._readable(request, repo)
        if found.gated:
            raise Refusal(403 if request.token else 401, "GatedRepo")
        sha = found.resolve(revision)
        if (content := found.commits[sha].get(name)) is None:
            raise Refusal(404, "EntryNotFound")
        headers = {"ETag": f'"{_file_id(name, content)}"', "X-Repo-Commit": sha}
        if name in found.corrupt:
            content = content[:-1] + bytes([content[-1] ^ 1])
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", "")):
            start, stop = int(asked[1]), min(int(asked[2] or len(content)) + 1, len(content))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
            return Reply(content[start:stop], 206, headers)
        return Reply(content, 200, headers)

    _head = _download

    def _preupload(self, request, repo, revision):
        found = self._readable(request, repo)
        self._require_write(request, repo)
        held = found.commits[found.resolve(revision)]
        answers = [
            {"path": name, "uploadMode": "lfs" if _is_lfs(name) else "regular", "shouldIgnore": False}
            | ({"oid": _file_id(name, held[name])} if name in held else {})
            for name in (file["path"] for file in json.loads(request.body)["files"])
        ]
        return Reply({"files": answers})

    def _batch(self, request, repo):
        self._require_write(request, repo)
        objects = json.loads(request.body)["objects"]
        for item in objects:
            if item["oid"] in self.blobs:
                continue
            upload = {"href": f"{self.url}/lfs/{item['oid']}"}
            if item["size"] > PART_BYTES:
                numbers = range(1, -(-item["size"] // PART_BYTES) + 1)
                parts = {str(number): f"{upload['href']}/{number}" for number in numbers}
                upload["header"] = {"chunk_size": str(PART_BYTES), **parts}
            item["actions"] = {"upload": upload, "verify": {"href": f"{self.url}/lfs/verify"}}
        return Reply({"objects": objects})

    def _put(self, request, oid, part=None):
        if part is None:
            return self._store(oid, request.body)
        self._parts[oid, int(part)] = request.body
        return Reply({}, 200, {"ETag": sha256(request.body)})

    def _complete(self, request, oid):
        numbers = (part["partNumber"] for part in json.loads(request.body)["parts"])
        return self._store(oid, b"".join(self._parts[oid, number] for number in numbers))

    def _store(self, oid, content):
        if sha256(content) != oid:
            raise Refusal(400)
        self.blobs[oid] = content
        return Reply({})

    def _verify(self, request):
        return Reply({}, 200 if json.loads(request.body)["oid"] in self.blobs else 404)

    def _commit(self, request, repo, revision):
        found = self._readable(request, repo)
        self._require_write(request, repo)
        head = found.resolve(revision)
        files = dict(found.commits[head])
        for line in request.body.splitlines():
            match json.loads(line):
                case {"key": "header", "value": header}:
                    if header.get("parentCommit", head) != head:
                        raise Refusal(412)
                case {"key": "file", "value": {"path": name, "content": content}}:
                    files[name] = base64.b64decode(content)
                case {"key": "lfsFile", "value": {"path": name, "oid": oid}} if oid in self.blobs:
                    files[name] = self.blobs[oid]
                case {"key": "deletedFile", "value": {"path": name}} if name in files:
                    del files[name]
                case _:
                    raise Refusal(400)
        if "create_pr" in request.query:
            found.pull_requests.append(header["summary"])
        number = len(found.pull_requests)
        sha = found.commit(files, f"refs/pr/{number}" if "create_pr" in request.query else revision)
        page = f"{self.url}/{repo}"
        links = {"commitUrl": f"{page}/commit/{sha}", "pullRequestUrl": f"{page}/discussions/{number}"}
        return Reply({"commitOid": sha, **links})


class _Server(ThreadingHTTPServer):
    # The client opens eight connections at once, and one that finds the queue full waits a second.
    request_queue_size = 64


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        headers = {key.lower(): value for key, value in self.headers.items()}
        reply = len(body) == length and self.server.hub.answer(self.command, self.path, headers, body)
        if not reply:
            return
        try:
            self.send_response(reply.status)
            for key, value in {"Content-Length": len(reply.body), **(reply.headers or {})}.items():
                self.send_header(key, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(reply.body)
        except ConnectionError:
            pass  # The client read all that it wanted, or was killed.

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *_):
        pass


def point_client_at(url, cache, monkeypatch):
    """For this process and its children. The client reads its environment only when it is imported."""
    environment = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(cache), "HF_TOKEN": WRITE_TOKEN}
    environment |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "no_proxy": "127.0.0.1"}
    for key, value in environment.items():
        monkeypatch.setenv(key, value)
    for key, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_URL_HOSTS": constants.HF_URL_HOSTS | {"127.0.0.1"},
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
    }.items():
        monkeypatch.setattr(constants, key, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """A fresh Hub and download cache, logged in as USER. The client's retries do not wait."""
    stand_in = Hub()
    point_client_at(stand_in.url, tmp_path_factory.mktemp("hub-cache"), monkeypatch)
    yield stand_in
    stand_in.close()
