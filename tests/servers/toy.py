"""An OpenAI-style server that misbehaves to order. Its prompt, or its flags, say how."""

import argparse
import json
import os
import signal
import socketserver
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

WORKER = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"
DAEMON = "import subprocess as s, sys; print(s.Popen(sys.argv[1:], stdout=s.DEVNULL).pid)"


class Handler(BaseHTTPRequestHandler):
    broken = False

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def event(self, finish=None, **delta):
        chunk = {"choices": [{"delta": delta, "finish_reason": finish}]}
        self.wfile.write(b"data: %b\n\n" % json.dumps(chunk).encode())

    def do_GET(self):
        self.answer(503 if flags.never_ready else 200, {})

    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        if not self.path.endswith("/completions"):
            return self.answer(200, {})
        order = json.loads(data)["messages"][-1]["content"]
        Handler.broken |= order == "break"
        if Handler.broken:
            return self.answer(500, {"error": "out of order"})
        self.send_response(200)
        self.end_headers()
        if order == "at once":
            return self.event("stop", content=json.dumps({"pid": os.getpid()}))
        self.event(role="assistant")
        if order == "hang":
            time.sleep(600)
        while order == "wait" and not Path("go on").exists():
            time.sleep(0.01)
        while order == "compute":
            pass
        facts = {"pid": os.getpid(), "workers": workers, "argv": sys.argv[1:], "cwd": os.getcwd()}  # noqa: PTH109
        facts |= {"env": dict(os.environ), "authorization": self.headers["authorization"]}
        self.event(content=json.dumps(facts))
        if order == "stall":
            time.sleep(600)
        return self.event("stop")

    def log_message(self, *_):
        pass


parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--port", "--rest_port", type=int)
parser.add_argument("--socket", "--uds", "--host")
parser.add_argument("--fail")
for switch in ("--never-ready", "--stubborn", "--list-devices"):
    parser.add_argument(switch, action="store_true")
flags, _ = parser.parse_known_args()
if flags.list_devices:
    sys.exit(print(os.environ["DEVICES"].replace(";", "\n")))
if "--verbose" in sys.argv:
    sys.exit(os.environ.get("LOAD_LOG", "").replace(";", "\n"))
print("starting with", *sys.argv[1:], flush=True)
if flags.fail:
    sys.exit(flags.fail)
workers = []
if flags.stubborn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # One worker stays in the group. The other leaves it, and is orphaned as a daemon is.
    workers.append(subprocess.Popen([sys.executable, "-c", WORKER]).pid)
    daemon = [sys.executable, "-c", DAEMON, sys.executable, "-c", WORKER]
    workers.append(int(subprocess.check_output(daemon, start_new_session=True)))
if flags.socket and flags.socket.endswith(".sock"):
    socketserver.ThreadingUnixStreamServer(flags.socket, Handler).serve_forever()
ThreadingHTTPServer(("127.0.0.1", flags.port), Handler).serve_forever()
