"""A stand-in for Kaggle's download API, at the local port that kagglehub uses when it is told to test."""

import contextlib
import http.server
import json
import threading


@contextlib.contextmanager
def serving(folder, version=3):
    """Every model is `folder`. The server's `status`, if set, answers each request instead."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(request)
            status, kind, body = (
                server.status or 200,
                "application/json",
                json.dumps({"versionNumber": version}).encode(),
            )
            if self.path.endswith("DownloadModelInstanceVersion") and not server.status:
                file = folder / request.get("path", "")
                status, kind, body = (
                    (200, "application/octet-stream", file.read_bytes())
                    if file.is_file()
                    else (404, kind, b"{}")
                )
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("localhost", 7777), Handler) as server:
        server.requests, server.status = [], None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
