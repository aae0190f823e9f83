"""A mirror of the Hub on loopback.

Wine takes a certificate whose revocation it cannot look up for a bad one, even when told not to, so the
command cannot use TLS there.
"""

import http.server
import shutil
import threading
import urllib.error
import urllib.request

import pytest


class NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_):
        return None


class Relay(http.server.BaseHTTPRequestHandler):
    # Where the Hub has sent a client, by the path that the client was given in its place.
    elsewhere = {}

    def do_GET(self):
        address = self.elsewhere.get(self.path, f"https://huggingface.co{self.path}")
        headers = {name: self.headers[name] for name in ["Range", "Accept-Encoding"] if name in self.headers}
        request = urllib.request.Request(address, headers=headers, method=self.command)
        try:
            answer = urllib.request.build_opener(NoRedirects).open(request)
        except urllib.error.HTTPError as error:
            answer = error
        self.send_response(answer.status)
        for name, value in answer.headers.items():
            if name.lower() == "location" and not value.startswith("/"):
                path = f"/elsewhere/{len(self.elsewhere)}"
                self.elsewhere[path], value = value, f"http://localhost:{self.server.server_port}{path}"
            if name.lower() not in ["connection", "transfer-encoding"]:
                self.send_header(name, value)
        self.end_headers()
        with answer:
            shutil.copyfileobj(answer, self.wfile)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def mirror():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
