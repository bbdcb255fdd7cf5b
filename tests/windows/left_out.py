"""The tests that do not run on Windows, or under Wine, each by a part of its id."""

import os
from pathlib import Path

TESTS = Path(__file__).parent.parent
# These need a compiler, or Linux's programs.
SUITES = ("dashboard", "deploy", "engines", "gpu", "heavy", "image", "pool", "real")
MODULES = {
    "installing/test_installing.py": "its packages are shell scripts",
    "plugins/test_phone.py": "the stand-in phone is this machine's own shell",
}
ON_WINDOWS = {
    "it needs a Unix socket, a named pipe of Unix's, or a file's mode": (
        "test_a_server_gets_a_private_place",
        "test_fetch.py::test_local_files",
    ),
    "it needs a signal, or a limit, that Windows lacks": (
        "test_surplus_connections_are_refused",
        "test_sigterm_drains_then_exits",
        "test_sighup_reloads",
        "test_a_header_cannot_make_the_decoder_fill_memory",
    ),
    "it is of vLLM or `tensor_parallel`, which Windows lacks": (
        "test_transformers_is_the_last_resort",
        "cannot be divided among 2",
        "test_server_flags.py::test_vllm",
        "test_each_server_is_told_its_parser",
    ),
    "its input is made by a Linux program": ("test_a_heic_photo_in_tiles", "test_images[HEIF]"),
    "it needs a POSIX shell": ("test_launch_prints_a_script",),
    "it needs a symbolic link, which few users may make": (
        "test_local_files_stay_under_their_folder",
        "test_init_finds_other_programs_models",
        "test_add_and_rm_keep_comments_line_ends_permissions_and_links",
    ),
    "it is of Linux's /sys": (
        "test_vulkan_reports_only_what",
        "test_devices.py::test_amd",
        "test_rocm_masks",
        "test_openvino_is_asked_in_a_child",
    ),
    "with no symbolic links, the hub's cache does not keep a file's checksum": (
        "test_pull_checks_what_arrives",
    ),
}
UNDER_WINE = {
    "Ctrl+Break kills a thread there, and calls no handler": ("finish[Ctrl+Break]",),
    "its cmd.exe drops a lone percent sign from whatever a batch file expands": (
        "a batch file-a percent sign",
    ),
}


def is_ignored(path, system):
    if system != "windows":
        return path.parent == TESTS / "windows" and path.name.startswith("test_")
    return any(path == TESTS / name for name in (*SUITES, *MODULES))


def why(test):
    listed = ON_WINDOWS | (UNDER_WINE if "WINEPREFIX" in os.environ else {})
    return next((why for why, parts in listed.items() if any(p in test for p in parts)), None)
