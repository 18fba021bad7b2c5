"""Coordinators and workers as processes, a link between two that can be cut, and jobs that wait for a fault."""

import re
import select
import socket
import socketserver
import threading
import uuid
from dataclasses import dataclass
from subprocess import Popen

from harness.binary import Dredge, finish, wait_until
from harness.jobs import JOBS, Job, assert_holds
from harness.proxy import Hold
from harness.servers import BUCKET
from harness.table import S3Table

ROWS = 640
# A task in the middle of each job: the others pass it, and the job cannot end without it.
ONE_PARTITION = r"p(=|%3D)17/part-"


class Server:
    """Started once it has logged `ready`, whose first group is then `address`."""

    def __init__(self, dredge, arguments, ready):
        self.log = dredge.home / f"{arguments[0]}-{uuid.uuid4().hex}.log"
        with open(self.log, "w") as log:
            self.process = dredge.start(*arguments, "--threads", "1", "--spill-dir", dredge.home, stderr=log)
        self.address = self.logs(ready)[0]

    def logs(self, pattern, times=1):
        """Waits until it has logged this so often, and returns the matches."""
        try:
            wait_until(lambda: len(re.findall(pattern, self.log.read_text())) >= times, self.process)
        except AssertionError as error:
            raise AssertionError(f"no '{pattern}' in:\n{self.log.read_text()}") from error
        return re.findall(pattern, self.log.read_text())

    def signal(self, number):
        self.process.send_signal(number)


def coordinator(dredge, *flags, listen="127.0.0.1:0"):
    return Server(dredge, ["coordinator", "--listen", listen, *flags], r"listening on (\S+)\n")


def worker(dredge, url, *flags, slots=6):
    return Server(dredge, ["worker", "--coordinator", url, "--slots", slots, *flags], r"shuffle on (\S+)\n")


def leader_and_standby(dredge, etcd, prefix, standby_etcd=None):
    leader = coordinator(dredge, "--etcd", etcd, "--etcd-prefix", prefix)
    leader.logs("leading, with 0")
    standby = coordinator(dredge, "--etcd", standby_etcd or etcd, "--etcd-prefix", prefix)
    standby.logs("standing by")
    return leader, standby


class Carrier(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.target)) as far:
            other = {self.request: far, far: self.request}
            for end in other:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for end in select.select(list(other), [], [])[0]:
                    self.server.is_whole.wait()
                    if not (data := end.recv(1 << 16)):
                        return
                    other[end].sendall(data)


class Link(socketserver.ThreadingTCPServer):
    """Leads to a server on loopback. While it is cut nothing passes, and nobody hangs up."""

    daemon_threads = True

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), Carrier)
        self.target, self.is_whole = int(url.rsplit(":", 1)[1]), threading.Event()
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.cut, self.mend = self.is_whole.clear, self.is_whole.set
        self.mend()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, *_):
        """Tests kill either end in mid-call."""

    def __exit__(self, *_):
        self.mend()
        self.shutdown()
        self.server_close()


@dataclass
class Run:
    """One of the jobs, on a table of its own."""

    name: str
    job: Job
    dredge: Dredge
    table: S3Table
    hold: Hold = None
    client: Popen = None

    @classmethod
    def prepare(cls, name, dredge, store, prefix, template):
        S3Table(store, f"{prefix}/{name}").upload(template)
        return cls(name, JOBS[name], dredge.using(f"s3://{BUCKET}/{prefix}/{name}"), S3Table(store, f"{prefix}/{name}/t"))

    def start(self, url, *flags):
        self.client = self.dredge.start(
            "sql", self.job.sql.format(rows=ROWS), "--set", "dredge.taskSize=4000", "--coordinator", url, *flags
        )

    def start_held(self, proxy, url, *flags):
        self.hold = proxy.hold("PUT", self.table.prefix + ONE_PARTITION)
        self.start(url, *flags)

    def journal_count(self, word):
        """How often a word is in the journal's records."""
        return sum(self.table.read(name).count(word.encode()) for name in self.table.journal() if re.search(r"/\d+\.json$", name))

    def finished_tasks(self):
        """Waits until the job is held back, and has journalled some tasks. Returns how many."""
        self.hold.wait(self.client)
        wait_until(lambda: self.journal_count('"outcomes"'), self.client)
        return self.journal_count('"written"')

    def assert_applied_once(self):
        assert self.table.versions() == [0, 1, 2]
        assert_holds(self.table, self.job.leaves(ROWS))

    def result(self):
        """Waits for the client, which must have shown the job's one commit, once."""
        [result] = finish(self.client).rows
        assert result["version"] == 2
        self.assert_applied_once()
        return result
