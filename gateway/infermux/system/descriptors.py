"""File descriptors, of which every connection takes one."""

import contextlib
import errno
import os
import sys

# Some programs that inherit the limit close every number up to it.
_ENOUGH = 65536
_LEAST_RESERVE = 64
# A probe, or starting a process, needs a few at once.
_FEW = 8


if sys.platform == "win32":

    def raise_limit() -> None:
        """A socket takes none there."""

    def most_connections() -> int:
        return _ENOUGH

else:
    import resource

    def raise_limit() -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        # macOS refuses more than a ceiling of its own.
        for most in (_ENOUGH, 10240):
            wanted = most if hard == resource.RLIM_INFINITY else min(most, hard)
            with contextlib.suppress(ValueError, OSError):
                if 0 <= soft < wanted:
                    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return

    def most_connections() -> int:
        """Each may need another to a server, and a reserve is left for everything else."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return _ENOUGH if limit < 0 else max((limit - max(_LEAST_RESERVE, limit // 8)) // 2, 4)


def ran_out(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def scarce() -> bool:
    with contextlib.ExitStack() as opened:
        try:
            for _ in range(_FEW):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            return ran_out(error)
    return False
