"""A loopback proxy in front of the test's S3 server, which fails, alters or holds chosen requests.

A fault is a function from a request to its reply; None hangs up without one.
"""

import os
import re
import socket
import struct
import threading
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from harness.binary import wait_until
from harness.servers import REGION, S3

COMMIT = r"/_delta_log/\d{20}\.json$"
DATA_FILE = r"/part-[^/]*\.parquet$"


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes


@dataclass
class Request:
    store: S3
    client: socket.socket
    method: str
    path: str
    headers: dict
    body: bytes

    def forward(self):
        connection = HTTPConnection("127.0.0.1", self.store.port)
        try:
            connection.request(self.method, self.path, self.body, self.headers)
            reply = connection.getresponse()
            return Reply(reply.status, {name.lower(): value for name, value in reply.getheaders()}, reply.read())
        finally:
            connection.close()


def refuse(status, code, detail=""):
    return lambda _: Reply(status, {}, f"<Error><Code>{code}</Code><Message>{code}</Message>{detail}</Error>".encode())


def hang_up(_):
    return None


def reset(request):
    """Unlike a tidy hang-up, this makes a client doubt whether a request may be repeated."""
    request.client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    os.close(request.client.detach())


def lose_reply(request):
    request.forward()


def ignore_condition(request):
    # The signature covers the header, so the request is signed again without it.
    unconditional = AWSRequest(request.method, request.store.endpoint + request.path, data=request.body)
    S3SigV4Auth(Credentials(request.store.key_id, request.store.secret), "s3", REGION).add_auth(unconditional)
    request.headers = dict(unconditional.headers)
    return request.forward()


class Hold:
    """Keeps requests waiting until it is released."""

    def __init__(self):
        self.arrived, self.released = threading.Event(), threading.Event()
        self.then = Request.forward

    def __call__(self, request):
        self.arrived.set()
        self.released.wait()
        return self.then(request)

    def wait(self, process):
        wait_until(self.arrived.is_set, process)

    def release(self, then=Request.forward):
        if not self.released.is_set():
            self.then = then
            self.released.set()


@dataclass
class Rule:
    method: str
    path: str
    fault: object
    applies: object
    seen: int = 0
    hit: list = field(default_factory=list)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        request = Request(self.server.store, self.connection, self.command, self.path, dict(self.headers), body)
        reply = self.server.fault_for(request)(request)
        if reply is None:
            self.close_connection = True
            return
        self.send_response_only(reply.status)
        reply.headers.pop("transfer-encoding", None)
        reply.headers.setdefault("content-length", str(len(reply.body)))
        for name, value in reply.headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            # Tests kill clients in mid-request.
            self.close_connection = True


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, store):
        super().__init__(("127.0.0.1", 0), Handler)
        self.store, self.rules, self.lock = store, [], threading.Lock()
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def on(self, method, path, fault, applies=lambda number: True):
        """`method` and `path` are regular expressions; `applies` picks among the matching requests, counted from 0."""
        self.rules.append(Rule(method, path, fault, applies))
        return self.rules[-1]

    def hold(self, method, path, applies=lambda number: True):
        return self.on(method, path, Hold(), applies).fault

    def fault_for(self, request):
        with self.lock:
            for rule in self.rules:
                if re.fullmatch(rule.method, request.method) and re.search(rule.path, request.path):
                    rule.seen += 1
                    if rule.applies(rule.seen - 1):
                        rule.hit.append(request.path)
                        return rule.fault
        return Request.forward

    def mend(self):
        """Ends every fault. Requests that are still held never reach the store."""
        with self.lock:
            rules, self.rules = self.rules, []
        for rule in rules:
            if isinstance(rule.fault, Hold):
                rule.fault.release(hang_up)

    def close(self):
        self.mend()
        self.shutdown()
        self.server_close()
