"""HTTP requests to the tests' own servers, and a Chromium to drive."""

import base64
import json
import os
import select
import signal
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from urllib.parse import urlsplit

from harness.binary import PATIENCE_SECONDS
from harness.servers import tool


@dataclass
class Answer:
    status: int
    text: str

    @property
    def json(self):
        return json.loads(self.text)


def get(url, token=None, method="GET", **headers):
    parts = urlsplit(url)
    connection = HTTPConnection(parts.netloc, timeout=PATIENCE_SECONDS)
    try:
        connection.request(method, parts.path, headers=headers | ({"Authorization": f"Bearer {token}"} if token else {}))
        reply = connection.getresponse()
        return Answer(reply.status, reply.read().decode())
    finally:
        connection.close()


def metrics(url, token=None):
    lines = get(f"{url}/metrics", token).text.splitlines()
    return {name: float(value) for name, value in (line.split(" ") for line in lines if not line.startswith("#"))}


class Page:
    """Speaks the DevTools protocol over Chromium's pipes: JSON messages, each ended by a zero byte."""

    def __init__(self, process):
        self.process, self.unread, self.calls, self.session = process, b"", 0, {}
        self.exceptions = []
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        self.call("Runtime.enable")
        self.call("Emulation.setDeviceMetricsOverride", width=1280, height=900, deviceScaleFactor=1, mobile=False)

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], PATIENCE_SECONDS)[0], "Chromium hangs"
            more = self.process.stdout.read(1 << 20)
            assert more, "Chromium has ended"
            self.unread += more
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def call(self, method, **parameters):
        self.calls += 1
        self.process.stdin.write(json.dumps({"id": self.calls, "method": method, "params": parameters, **self.session}).encode() + b"\0")
        while (message := self.receive()).get("id") != self.calls:
            if message.get("method") == "Runtime.exceptionThrown":
                self.exceptions.append(message["params"])
        return message.get("result", message)

    def open(self, url):
        assert "errorText" not in self.call("Page.navigate", url=url)

    def evaluate(self, script):
        """None if it fails, as it does while a page loads."""
        return self.call("Runtime.evaluate", expression=script, returnByValue=True).get("result", {}).get("value")

    def texts(self, selector):
        """Of the elements that are shown."""
        shown = f"[...document.querySelectorAll({json.dumps(selector)})].filter((node) => node.checkVisibility())"
        return self.evaluate(f"{shown}.map((node) => node.textContent)") or []

    def shows(self, selector, text=""):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not any(text in shown for shown in self.texts(selector)):
            assert not self.exceptions and time.monotonic() < deadline, (selector, text, self.exceptions, self.texts("body"))
            time.sleep(0.05)

    def click(self, selector):
        assert self.evaluate(f"document.querySelector({json.dumps(selector)}).click(), true")

    def type(self, selector, text):
        self.evaluate(f"document.querySelector({json.dumps(selector)}).focus()")
        self.call("Input.insertText", text=text)

    def photograph(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot", captureBeyondViewport=True)["data"]))


@contextmanager
def browser(folder):
    flags = ["--headless", "--remote-debugging-pipe", f"--user-data-dir={folder}", "--no-first-run", "--no-proxy-server"]
    flags += [f"--disable-{part}" for part in ["gpu", "quic", "sync", "background-networking", "component-update", "dev-shm-usage"]]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    # Chromium's pipes are descriptors 3 and 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >chromium.log 2>&1', "sh", tool("browser/chromium").resolve(), *flags]
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, start_new_session=True) as process:
        try:
            yield Page(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
