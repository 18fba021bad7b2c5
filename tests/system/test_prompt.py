"""`dredge sql` at a terminal."""

import fcntl
import os
import pty
import re
import select
import signal
import struct
import termios

import pytest

from harness.binary import PATIENCE_SECONDS

UP, CTRL_C, CTRL_D = "\x1b[A", "\x03", "\x04"


class Terminal:
    def __init__(self, dredge, *flags):
        self.screen, terminal = pty.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 200, 0, 0))
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
        owning = {"start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
        self.process = dredge.using(TERM="xterm").start("sql", *flags, **streams, **owning)
        os.close(terminal)
        self.unread = ""

    def expect(self, pattern):
        while not (found := re.search(pattern, self.unread, re.DOTALL)):
            assert select.select([self.screen], [], [], PATIENCE_SECONDS)[0], self.unread
            try:
                self.unread += os.read(self.screen, 65536).decode()
            except OSError:
                pytest.fail(f"it ended without showing {pattern}: {self.unread}")
        self.unread = self.unread[found.end() :]

    def press(self, keys):
        os.write(self.screen, keys.encode())

    def enter(self, keys, shows):
        self.expect("dredge> ")
        self.press(keys)
        self.expect(shows)

    def exit_code(self):
        code = self.process.wait(PATIENCE_SECONDS)
        os.close(self.screen)
        return code


def test_statements_span_lines_share_a_session_and_outlive_an_error(dredge):
    terminal = Terminal(dredge)
    terminal.enter("CREATE TEMPORARY VIEW v AS -- a comment;\rSELECT 'a;\rb' AS text,\r6 * 7 AS n; SELECT 1 AS one;\r", '"one":1')
    terminal.enter("SELECT * FROM nowhere;\r", "error: [^\n]*nowhere")
    terminal.enter("SELECT * FROM v; -- done\r", re.escape(r'{"text":"a;\nb","n":42}'))
    terminal.enter("quit\r", "\n")
    assert terminal.exit_code() == 0


def test_history_outlives_the_process(dredge):
    for keys in ["SELECT 6 *\r7 AS n;\r", UP + "\r"]:
        terminal = Terminal(dredge)
        terminal.enter(keys, '"n":42')
        terminal.enter(CTRL_D, "\n")
        assert terminal.exit_code() == 0
    assert (dredge.home / ".local/state/dredge/history").stat().st_mode & 0o077 == 0


def test_ctrl_c_stops_a_statement_and_sigterm_the_prompt(dredge, table):
    terminal = Terminal(dredge, "--log-format", "json")
    terminal.enter("CREATE TABLE t AS SELECT id FROM range(9000000000000000) WHERE xxhash64(id) = 0;\r", "statement started")
    terminal.press(CTRL_C)
    terminal.expect("interrupted")
    terminal.enter("SELECT 1 AS n;\r", '"n":1')
    assert not (table.path / "_delta_log").exists()
    terminal.expect("dredge> ")
    terminal.process.terminate()
    assert terminal.exit_code() == -signal.SIGTERM


def test_a_job_id_needs_a_script(dredge):
    terminal = Terminal(dredge, "--job-id", "j")
    terminal.expect("--job-id and --output need a script")
    assert terminal.exit_code() == 2
