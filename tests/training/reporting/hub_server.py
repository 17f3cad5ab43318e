"""A stand-in for the part of the Hub's HTTP interface that uploads use. It keeps its repositories in memory."""

import base64
import json
import re
from http.server import BaseHTTPRequestHandler, HTTPServer

TOKEN = "hf_stand_in_token"


class HubServer(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private, self.files = {}, {}  # by repository, and by repository and branch
        self.takes_commits = True

    def add(self, name, private, files=()):
        self.private[name], self.files[name, "main"] = private, dict.fromkeys(files, b"old")

    def answer(self, path, body):
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization'] or 'me'}/{asked['name']}"
            if name in self.private:
                return 409, {"url": f"{self.url}/{name}", "error": "it exists"}
            self.add(name, bool(asked.get("private")) or asked.get("visibility") == "private")
            return 200, {"url": f"{self.url}/{name}"}
        name, action, branch = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(\w+)/([^/]+))?", path).groups()
        if action is None:
            return 200, {"id": name, "private": self.private[name]}
        if action == "branch":
            self.files.setdefault((name, branch), dict(self.files[name, "main"]))
            return 200, {}
        files = self.files[name, branch]
        if action == "tree":
            return 200, [{"type": "file", "path": each, "size": 1, "oid": "0"} for each in files]
        if action == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [{"path": each["path"], **mode} for each in json.loads(body)["files"]]}
        if not self.takes_commits:
            return 403, {"error": "no storage left"}
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        return 200, {"commitUrl": f"{self.url}/{name}/commit/{'1' * 40}", "commitOid": "1" * 40}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        status, answer = self.server.answer(self.path.split("?")[0], body) if is_known else (401, {"error": "who?"})
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass
