"""MinIO on loopback, behind a relay that adds 30 ms to each request and counts the traffic.

usage: slow_s3.py FROM TO      Copies a folder to or from s3://…, without the delay.
"""

import asyncio
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.request import urlopen

from process import TOOLS

DELAY = 0.03
PIECE = 1 << 20


class Relay:
    def __init__(self, port: int) -> None:
        self.port = port
        self.requests = self.sent = self.received = 0

    def take_traffic(self) -> str:
        text = f", {self.requests} requests, {self.received >> 20} MiB read, {self.sent >> 20} MiB written"
        self.requests = self.sent = self.received = 0
        return text

    async def answer(self, replies: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError):
            while piece := await replies.read(PIECE):
                self.received += len(piece)
                client.write(piece)
                await client.drain()
        client.close()

    async def serve(self, requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        replies, store = await asyncio.open_connection("127.0.0.1", self.port, limit=PIECE)
        answering = asyncio.create_task(self.answer(replies, client))
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while head := await requests.readuntil(b"\r\n\r\n"):
                length = re.search(rb"(?i)\r\ncontent-length: *(\d+)", head)
                left = int(length[1]) if length else 0
                self.requests, self.sent = self.requests + 1, self.sent + left
                await asyncio.sleep(DELAY)
                store.write(head)
                while left and (piece := await requests.read(min(left, PIECE))):
                    left -= len(piece)
                    store.write(piece)
                    await store.drain()
        store.close()
        await answering


def is_up(url: str) -> bool:
    with suppress(OSError), urlopen(f"{url}/minio/health/cluster", timeout=10):
        return True
    return False


@contextmanager
def serving() -> Iterator[Relay]:
    """Points this process's environment at it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        relay = Relay(probe.getsockname()[1])
    direct, key, secret = f"http://127.0.0.1:{relay.port}", secrets.token_hex(8), secrets.token_hex(16)
    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(relay.serve, "127.0.0.1", 0, limit=PIECE))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", "DIRECT_S3": direct}
    os.environ |= {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret, "AWS_REGION": "us-east-1", "AWS_ALLOW_HTTP": "true"}
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_METADATA_ENDPOINT": direct, "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
    variables = {"PATH": os.environ["PATH"], "MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret}
    variables |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    with tempfile.TemporaryDirectory() as folder:
        command = [str(TOOLS / "servers/bin/minio"), "server", f"{folder}/data", "--quiet", "--address", f"127.0.0.1:{relay.port}"]
        minio = subprocess.Popen(command, env=variables | {"HOME": folder}, stdout=subprocess.DEVNULL)
        try:
            while not is_up(direct):
                if minio.poll() is not None:
                    raise ChildProcessError("MinIO did not start")
                time.sleep(0.1)
            yield relay
        finally:
            minio.kill()
            minio.wait()


if __name__ == "__main__":
    from pyarrow import fs

    keys = {"access_key": os.environ["AWS_ACCESS_KEY_ID"], "secret_key": os.environ["AWS_SECRET_ACCESS_KEY"]}
    s3 = fs.S3FileSystem(endpoint_override=os.environ["DIRECT_S3"], region="us-east-1", allow_bucket_creation=True, **keys)
    (reader, source), (writer, target) = ((s3, url[5:]) if url.startswith("s3://") else (fs.LocalFileSystem(), url) for url in sys.argv[1:])
    writer.create_dir(target.split("/")[0] if writer is s3 else f"{target}/_delta_log")
    for file in reader.get_file_info(fs.FileSelector(source, recursive=True)):
        if file.is_file and "/_dredge/" not in file.path:
            with writer.open_output_stream(target + file.path.removeprefix(source)) as copy:
                copy.write(reader.open_input_file(file.path).read())
