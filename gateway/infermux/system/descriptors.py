"""The limit on file descriptors. Every connection takes one."""

import contextlib
import errno
import os
import sys

# The limit is raised no further, since some programs that inherit it close every number up to it.
_MAX_DESCRIPTORS = 65536
_MIN_RESERVE = 64
# A device probe, or starting a process, needs this many descriptors at once.
_MIN_FREE = 8


if sys.platform == "win32":

    def raise_limit() -> None:
        """Do nothing: on Windows a socket takes no descriptor."""

    def connection_limit() -> int:
        return _MAX_DESCRIPTORS

else:
    import resource

    def raise_limit() -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        # macOS refuses more than a ceiling of its own.
        for ceiling in (_MAX_DESCRIPTORS, 10240):
            wanted = ceiling if hard == resource.RLIM_INFINITY else min(ceiling, hard)
            with contextlib.suppress(ValueError, OSError):
                if 0 <= soft < wanted:
                    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return

    def connection_limit() -> int:
        """How many clients to accept, allowing each a second socket and keeping a reserve."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return (
            _MAX_DESCRIPTORS if limit < 0 else max((limit - max(_MIN_RESERVE, limit // 8)) // 2, 4)
        )


def ran_out(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def scarce() -> bool:
    """Whether the process has almost run out of descriptors."""
    with contextlib.ExitStack() as opened:
        try:
            for _ in range(_MIN_FREE):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            return ran_out(error)
    return False
