"""Windows calls that Python lacks: Job Objects, access lists and command lines."""

import ctypes
import msvcrt
import os
import re
import struct
import sys
from ctypes import wintypes
from pathlib import Path
from typing import Any

assert sys.platform == "win32"

_KILL_ON_CLOSE, _LIMIT_MEMORY, _LIMIT_TIME, _NO_CRASH_DIALOG = 0x2000, 0x100, 0x2, 0x400
_PROCESS_IDS, _EXTENDED_LIMITS = 3, 9
_TOKEN_QUERY, _TOKEN_USER = 8, 1
_DACL, _PROTECTED_DACL = 4, 0x80000000
_SET_SPARSE = 0x900C4
_THIS_PROCESS = wintypes.HANDLE(-1)
_MAX_PROCESSES = 4096
_MAX_PATH_LENGTH = 32768


def _call(library: str, function: str, *arguments: object, restype: Any = wintypes.BOOL) -> Any:
    found = getattr(ctypes.WinDLL(library, use_last_error=True), function)
    found.restype = restype
    if not (result := found(*arguments)):
        raise ctypes.WinError(ctypes.get_last_error())
    return result


class Job:
    """A Job Object with this process and all that it starts later, which end when it does."""

    def __init__(self, *, memory: int = 0, cpu_seconds: int = 0) -> None:
        created = _call("kernel32", "CreateJobObjectW", None, None, restype=wintypes.HANDLE)
        self._handle = wintypes.HANDLE(created)
        flags = _KILL_ON_CLOSE | _NO_CRASH_DIALOG
        flags |= _LIMIT_MEMORY * bool(memory) | _LIMIT_TIME * bool(cpu_seconds)
        # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, in its 64-bit layout.
        limits = struct.pack("q8xI92xQ24x", cpu_seconds * 10**7, flags, memory)
        arguments = self._handle, _EXTENDED_LIMITS, limits, len(limits)
        _call("kernel32", "SetInformationJobObject", *arguments)
        _call("kernel32", "AssignProcessToJobObject", self._handle, _THIS_PROCESS)

    def others(self) -> list[int]:
        """The ids of the job's other processes, including orphans."""
        found = ctypes.create_string_buffer(8 + 8 * _MAX_PROCESSES)
        arguments = self._handle, _PROCESS_IDS, found, len(found), None
        _call("kernel32", "QueryInformationJobObject", *arguments)
        (count,) = struct.unpack_from("I", found, 4)
        return [pid for pid in struct.unpack_from(f"{count}Q", found, 8) if pid != os.getpid()]


def _user_sid() -> str:
    """The security identifier (SID) of this process's user."""
    token, size, text = wintypes.HANDLE(), wintypes.DWORD(), wintypes.LPWSTR()
    user = (ctypes.c_void_p * 64)()
    _call("advapi32", "OpenProcessToken", _THIS_PROCESS, _TOKEN_QUERY, ctypes.byref(token))
    arguments = token, _TOKEN_USER, user, ctypes.sizeof(user), ctypes.byref(size)
    _call("advapi32", "GetTokenInformation", *arguments)
    _call("kernel32", "CloseHandle", token)
    _call("advapi32", "ConvertSidToStringSidW", ctypes.c_void_p(user[0]), ctypes.byref(text))
    sid = text.value or ""
    ctypes.windll.kernel32.LocalFree(text)
    return sid


def restrict_to_user(folder: Path) -> None:
    """Allow only this user and SYSTEM into a folder, and into whatever is created in it."""
    wanted, descriptor = f"D:P(A;OICI;FA;;;{_user_sid()})(A;OICI;FA;;;SY)", ctypes.c_void_p()
    convert = "ConvertStringSecurityDescriptorToSecurityDescriptorW"
    _call("advapi32", convert, wanted, 1, ctypes.byref(descriptor), None)
    try:
        parts = wintypes.DWORD(_DACL | _PROTECTED_DACL)
        _call("advapi32", "SetFileSecurityW", str(folder), parts, descriptor)
    finally:
        ctypes.windll.kernel32.LocalFree(descriptor)


def access_list(path: Path) -> bytes:
    found, size = ctypes.create_string_buffer(2**17), wintypes.DWORD()
    _call("advapi32", "GetFileSecurityW", str(path), _DACL, found, len(found), ctypes.byref(size))
    return found.raw[: size.value or None]


def set_access_list(path: Path, descriptor: bytes) -> None:
    _call("advapi32", "SetFileSecurityW", str(path), _DACL, descriptor)


def make_sparse(descriptor: int) -> None:
    handle, size = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor)), wintypes.DWORD()
    arguments = handle, _SET_SPARSE, None, 0, None, 0, ctypes.byref(size), None
    _call("kernel32", "DeviceIoControl", *arguments)


def path_of(descriptor: int) -> Path:
    """The path of an open file, with links resolved."""
    handle = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))
    found = ctypes.create_unicode_buffer(_MAX_PATH_LENGTH)
    _call("kernel32", "GetFinalPathNameByHandleW", handle, found, len(found), 0)
    return Path(found.value.replace("\\\\?\\UNC\\", "\\\\", 1).removeprefix("\\\\?\\"))


def split_command(line: str) -> list[str]:
    count, words = ctypes.c_int(), ctypes.POINTER(wintypes.LPWSTR)
    spaced = re.sub(r'("[^"]*")|[\r\n]', lambda found: found[1] or " ", line)
    # CommandLineToArgvW parses the first word by other rules, so give it a dummy one.
    found = _call(
        "shell32", "CommandLineToArgvW", f"a {spaced}", ctypes.byref(count), restype=words
    )
    try:
        return list(found[1 : count.value])
    finally:
        ctypes.windll.kernel32.LocalFree(found)
