"""The command on a terminal of its own."""

import contextlib
import os
import re
import signal
import sys

import pexpect

_STYLES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]| +(?=\r)")


def _heed_ctrl_c():
    """A shell's background job ignores SIGINT, and the tests' children would inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextlib.contextmanager
def on_terminal(*arguments, command=(sys.executable, "-m", "infermux"), env=(), seconds=300):
    variables = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"} | dict(env)
    words = [*map(str, (*command, *arguments))]
    child = pexpect.spawn(
        words[0], words[1:], seconds, env=variables, encoding="utf-8", preexec_fn=_heed_ctrl_c
    )
    child.delaybeforesend = None
    with child:
        yield child


def wait_for_prompt(child):
    """Return what was printed before the line editor began to read, which it marks in this way."""
    child.expect_exact("\x1b[?2004h")
    return child.before


def exit_status(child):
    child.expect(pexpect.EOF)
    return child.wait()


def unstyled(text):
    return _STYLES.sub("", text)
