"""Every call that differs between operating systems. Imports nothing else of ours."""

import sys

# "linux", "darwin" or "windows"
OS = "windows" if sys.platform == "win32" else sys.platform
