"""Running other people's programs where they can reach only loopback."""

import os
import sys

from tests import assets


def offline(request, *needs):
    """Runs the test again in a network namespace. True in there, where the test has its work."""
    if os.environ.get("INFERMUX_TEST_ALONE"):
        return True
    for fetch in needs:
        fetch()
    loopback = "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, "
    loopback += "struct.pack('16sH22x', b'lo', 1))"
    script = f'"$0" -c "{loopback}" && exec "$0" -m pytest -q -rP -p no:cacheprovider "$1"'
    command = ["unshare", "--net", *(["--map-root-user"] * bool(os.getuid())), "sh", "-c", script]
    env = {"INFERMUX_TEST_ALONE": "1", "INFERMUX_TEST_CACHE": str(assets.CACHE)}
    print(output := assets.run(*command, sys.executable, request.node.nodeid, env=env))
    assert "1 passed" in output
    return False
