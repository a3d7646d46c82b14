"""A mock Hugging Face Hub on loopback: me/tuned accepts uploads, and me/base serves downloads."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


def is_lfs_file(name):
    return name.endswith((".safetensors", ".gguf"))


class MockHub(ThreadingHTTPServer):
    def __init__(self, monkeypatch):
        super().__init__(("127.0.0.1", 0), HubRequestHandler)
        self.url, self.closing = f"http://127.0.0.1:{self.server_port}", threading.Event()
        self.created = self.fault = None
        self.files, self.blobs, self.commits = {}, {}, []  # The state of me/tuned.
        self.revisions = {}  # For me/base: revision name -> (commit hash, directory).
        cache_directory = str(Path("hub-cache").resolve())
        variables = {"HF_ENDPOINT": self.url, "HF_TOKEN": "writer", "NO_PROXY": "127.0.0.1"}
        for name, value in (variables | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}).items():
            monkeypatch.setenv(name, value)
        constants = {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": cache_directory,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", self.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # It caches the endpoint.
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish_base(self, directory, *tags):
        """Serve `directory` as main and as `tags` of me/base, and return the commit hash."""
        commit = compute_sha256(directory.encode())[:40]
        self.revisions |= dict.fromkeys([commit, "main", *tags], (commit, Path(directory)))
        return commit


class HubRequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def serve_request(self):
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "/me/base" in path:
            return self.serve_base(hub, path.partition("/me/base")[2].split("/")[1:])
        if path.startswith("/store/"):
            hub.blobs[path.removeprefix("/store/")] = body
            return self.send_reply({})
        if self.headers["Authorization"] != "Bearer writer" and "auth-check" in path:
            return self.send_reply({}, 403)
        if path == "/api/repos/create":
            hub.created = hub.created or json.loads(body)
            return self.send_reply({"url": f"{hub.url}/me/tuned"})
        if "/tree/" in path:
            return self.send_reply([describe_file(*file) for file in hub.files.items()])
        if "/resolve/" in path:
            return self.send_reply(hub.files[path.rpartition("/")[2]])
        if path.endswith("/lfs-files"):
            fields = {"filename": "", "oid": "", "pushedAt": "2020-01-01T00:00:00.000Z", "size": 1}
            return self.send_reply([fields | {"fileOid": sha256} for sha256 in hub.blobs])
        if path.endswith("/lfs-files/batch"):
            for sha256 in json.loads(body)["deletions"]["sha"]:
                del hub.blobs[sha256]
            return self.send_reply({})
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            for file in files:
                mode = "lfs" if is_lfs_file(file["path"]) else "regular"
                file.update(uploadMode=mode, shouldIgnore=False)
            return self.send_reply({"files": files})
        if path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            for entry in objects:
                entry["actions"] = {"upload": {"href": f"{hub.url}/store/{entry['oid']}"}}
            return self.send_reply({"transfer": "basic", "objects": objects})
        if "/commit/" in path:
            return self.apply_commit(hub, [json.loads(line) for line in body.splitlines()])
        return self.send_reply({"id": "me/tuned", "sha": "0" * 40})

    def serve_base(self, hub, path_segments):
        endpoint, revision, *file_segments = path_segments or ["revision", "main"]
        if revision not in hub.revisions:
            return self.send_reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        commit, directory = hub.revisions[revision]
        path, headers = directory.joinpath(*file_segments), {"X-Repo-Commit": commit}
        if not path.exists():
            return self.send_reply({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        if endpoint == "resolve":
            content = path.read_bytes()
            return self.send_reply(content, 200, headers | {"ETag": compute_sha256(content)})
        if endpoint == "tree":
            entries = [describe_file(file.name, file.read_bytes()) for file in path.iterdir()]
            return self.send_reply(entries)
        siblings = [{"rfilename": file.name} for file in directory.iterdir()]
        return self.send_reply({"id": "me/base", "sha": commit, "siblings": siblings})

    def apply_commit(self, hub, records):
        if hub.fault == "hang":
            return hub.closing.wait(60)
        if hub.fault:
            return self.send_reply({"error": "The repo is over its quota"}, 400)
        header, *operations = records
        for operation in operations:
            value = operation["value"]
            if operation["key"] == "deletedFile":
                del hub.files[value["path"]]
            else:
                blob = hub.blobs.get(value.get("oid"))
                hub.files[value["path"]] = blob or base64.b64decode(value["content"])
        hub.commits.append(header["value"]["summary"])
        return self.send_reply({"commitUrl": f"{hub.url}/me/tuned/commit/1", "commitOid": "1"})

    do_GET = do_HEAD = do_POST = do_PUT = serve_request


def describe_file(name, content):
    entry = {"type": "file", "path": name, "size": len(content), "oid": "0"}
    if is_lfs_file(name):
        entry["lfs"] = {"oid": compute_sha256(content), "size": len(content), "pointerSize": 1}
    return entry
