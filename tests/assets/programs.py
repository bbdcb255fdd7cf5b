"""The programs that check the dashboard and deploy/. Each is installed once, and needs no root."""

import os
import shutil
import sysconfig
from pathlib import Path

from tests.assets import cached, run

_APT_OPTIONS = ("-qq", "-o", "Debug::NoLocking=1")


def from_conda(name, *packages):
    def make(folder):
        assert shutil.which("micromamba"), f"put micromamba on PATH, to install {name}"
        run("micromamba", "create", "-y", "-p", folder, "-c", "conda-forge", *packages)

    return cached(name, make) / "bin"


def from_debian(name, *packages):
    """A folder with these packages unpacked, and whichever of their needs the system lacks."""

    def make(folder):
        assert shutil.which("apt-get"), f"put {name} on PATH"
        state = folder / "apt"
        for part in ("lists", "archives"):
            (state / part / "partial").mkdir(parents=True)
        apt = ("apt-get", *_APT_OPTIONS, "-o", f"Dir::State::lists={state}/lists")
        apt += ("-o", f"Dir::Cache={state}")
        run(*apt, "update")
        fetch = ("--yes", "--download-only", "--reinstall", "--no-install-recommends")
        run(*apt, "install", *fetch, *packages)
        for archive in state.glob("archives/*.deb"):
            run("dpkg-deb", "--extract", archive, folder)
        shutil.rmtree(state)

    return cached(name, make)


def environment(root, *private):
    """The variables under which a program from `from_debian` finds its libraries."""
    triplet = sysconfig.get_config_var("MULTIARCH")
    folders = [root / lib / triplet / part for lib in ("usr/lib", "lib") for part in ("", *private)]
    return os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(map(str, folders))}


def chromium():
    """The program and its environment: the one on PATH, or else Debian's."""
    if found := shutil.which("chromium"):
        return Path(found), dict(os.environ)
    root = from_debian("chromium", "chromium-headless-shell", "fonts-inter", "fonts-dejavu-core")
    fonts = root / "fonts.conf"
    faces = {"system-ui": "Inter", "sans-serif": "Inter", "monospace": "DejaVu Sans Mono"}
    aliases = "".join(
        f"<alias><family>{generic}</family><prefer><family>{face}</family></prefer></alias>"
        for generic, face in (faces | {"sans": "Inter"}).items()
    )
    fonts.write_text(
        f"<fontconfig><dir>{root}/usr/share/fonts</dir>"
        f"<cachedir>{root}/font-cache</cachedir>{aliases}</fontconfig>"
    )
    variables = environment(root, "pulseaudio") | {"FONTCONFIG_FILE": str(fonts)}
    return root / "usr/lib/chromium/chromium-headless-shell", variables


def systemd_analyze():
    """The program and its environment: the one on PATH, or else Debian's."""
    if found := shutil.which("systemd-analyze"):
        return Path(found), dict(os.environ)
    root = from_debian("systemd", "systemd")
    units = {"SYSTEMD_UNIT_PATH": f"{root}/lib/systemd/system:{root}/usr/lib/systemd/system"}
    return root / "usr/bin/systemd-analyze", environment(root, "systemd") | units


def prometheus():
    """A folder with prometheus and promtool: the one on PATH, or else Debian's."""
    if (found := shutil.which("prometheus")) and Path(found).with_name("promtool").exists():
        return Path(found).parent
    return from_debian("prometheus", "prometheus") / "usr/bin"


def bubblewrap():
    return shutil.which("bwrap") or from_conda("bubblewrap", "bubblewrap") / "bwrap"


def searx():
    """A folder with Debian's searx, which runs on the system's Python."""
    return from_debian("searx", "searx")


def compose():
    return from_conda("compose-5", "docker-compose=5") / "docker-compose"


def kubernetes():
    """A folder with kube-apiserver, etcd and kustomize."""
    return from_conda("kubernetes-1.34", "kubernetes-server=1.34", "etcd", "kustomize=5")
