"""Enough of Cloud Storage's JSON API, on loopback, for gcsfs and tensorstore."""

import contextlib
import email
import http.server
import itertools
import json
import os
import re
import threading
import urllib.parse
from unittest import mock

_generations = itertools.count(1)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def answer(self, code, body=b"", **headers):
        if code >= 400:
            body = {"error": {"code": code, "message": self.responses[code][0]}}
        kind = "application/octet-stream" if isinstance(body, bytes) else "application/json"
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(code)
        for name, value in {"Content_Length": len(body), "Content_Type": kind, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def about(self, name):
        content, generation = self.server.objects[name]
        times = dict.fromkeys(("timeCreated", "updated"), "2026-01-01T00:00:00.000Z")
        sizes = {"size": str(len(content)), "generation": str(generation), "metageneration": "1"}
        return {"kind": "storage#object", "bucket": "bucket", "name": name, **sizes, **times}

    def handle_request(self):
        url = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        found = re.fullmatch(r"(?:/(upload|download))?/storage/v1/b/([^/]+)(/o)?/?(.*)", url.path)
        if not found or found[2] != "bucket":
            return self.answer(403 if found and found[2] == "private" else 404)
        with self.server.lock:
            if found[1] == "upload":
                return self.upload()
            if not found[3]:
                return self.answer(200, {"kind": "storage#bucket", "name": "bucket"})
            if "/rewriteTo/" in found[4]:
                source, target = (urllib.parse.unquote(n) for n in found[4].split("/rewriteTo/b/bucket/o/"))
                self.server.objects[target] = self.server.objects[source][0], next(_generations)
                return self.answer(200, {"done": True, "resource": self.about(target)})
            return self.one(urllib.parse.unquote(found[4])) if found[4] else self.listing()

    do_GET = do_POST = do_PUT = do_DELETE = handle_request

    def is_other_generation(self, name):
        now = str(self.server.objects.get(name, (b"", 0))[1])
        return self.query.get("ifGenerationMatch", now) != now

    def one(self, name):
        if name not in self.server.objects:
            return self.answer(404)
        content, generation = self.server.objects[name]
        if self.is_other_generation(name):
            return self.answer(412)
        if self.command == "DELETE":
            del self.server.objects[name]
            return self.answer(204)
        if self.query.get("ifGenerationNotMatch") == str(generation):
            return self.answer(304)
        if self.query.get("alt") != "media":
            return self.answer(200, self.about(name))
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return self.answer(200, content, x_goog_generation=generation)
        start = int(span[1]) if span[1] else max(len(content) - int(span[2]), 0)
        part = content[start : int(span[2]) + 1 if span[1] and span[2] else None]
        within = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return self.answer(206, part, x_goog_generation=generation, Content_Range=within)

    def listing(self):
        prefix, items, folders = self.query.get("prefix", ""), [], set()
        for name in sorted(name for name in self.server.objects if name.startswith(prefix)):
            if not self.query.get("startOffset", "") <= name < self.query.get("endOffset", "\uffff"):
                continue
            first, slash, _ = name[len(prefix) :].partition("/")
            if slash and "delimiter" in self.query:
                folders.add(f"{prefix}{first}/")
            else:
                items.append(self.about(name))
        self.answer(200, {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)})

    def upload(self):
        kind, name, content = self.query.get("uploadType"), self.query.get("name"), self.body
        if kind == "multipart":
            message = email.message_from_bytes(
                f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + content
            )
            _, about, content, _ = content.split(b"--" + message.get_boundary().encode())
            name, content = json.loads(about.split(b"\n\n", 1)[1])["name"], content.split(b"\n\n", 1)[1][:-1]
        elif kind == "resumable":
            name = name or json.loads(content)["name"]
            self.server.drafts[name] = b""
            address = f"{self.server.address}/upload/storage/v1/b/bucket/o?name={urllib.parse.quote(name)}"
            return self.answer(200, Location=address)
        elif kind is None:
            content = self.server.drafts[name] = self.server.drafts[name] + content
            if self.headers["Content-Range"].endswith("/*"):
                return self.answer(308, Range=f"bytes=0-{len(content) - 1}")
        if self.is_other_generation(name):
            return self.answer(412)
        self.server.objects[name] = content, next(_generations)
        return self.answer(200, self.about(name))


@contextlib.contextmanager
def serving():
    """Gives the server of gs://bucket, to which this process and its children are pointed."""
    import fsspec

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.objects, server.drafts, server.lock = {}, {}, threading.Lock()
    server.address = f"http://127.0.0.1:{server.server_port}"
    server.put = lambda name, content: server.objects.update({name: (content, next(_generations))})
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {"STORAGE_EMULATOR_HOST": server.address, "TENSORSTORE_GCS_HTTP_URL": server.address}
    environment |= {
        "FSSPEC_GS_TOKEN": "anon",
        "FSSPEC_GCS_TOKEN": "anon",
        "GCE_METADATA_ROOT": server.address.removeprefix("http://"),
    }
    try:
        with (
            mock.patch.dict(os.environ, environment),
            mock.patch.dict(fsspec.config.conf, gs={"token": "anon"}, gcs={"token": "anon"}),
        ):
            yield server
    finally:
        server.shutdown()
        server.server_close()
