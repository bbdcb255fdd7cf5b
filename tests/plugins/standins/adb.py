"""A stand-in for adb and one phone, whose storage is a folder beside this script's launcher."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

home, arguments = Path(sys.argv[1]), sys.argv[2:]
state = json.loads((home / "state.json").read_text())
with (home / "calls.jsonl").open("a") as calls:
    print(json.dumps(arguments), file=calls)
serial = state["serial"]


def on_phone(text):
    return text.replace("/data/local/tmp", str(home / "storage"))


match arguments:
    case ["devices"]:
        print("List of devices attached")
        print(f"{serial}\t{state['state']}\n" if state["state"] else "")
    case ["-s", named, *_] if named != serial or state["state"] != "device":
        sys.exit(f"adb: device '{named}' not found")
    case ["-s", _, "push", source, target]:
        # Like adb, it would copy a link and not its file.
        shutil.copyfile(source, on_phone(target), follow_symlinks=False)
        if state.get("damages") and target.endswith(".pte"):
            os.truncate(on_phone(target), 100)
    case ["-s", _, "shell", script]:
        facts = (
            'getprop() { case $1 in *.model) echo "${1#ro.}" | sed "s/product.*/Phone/;'
            f's/soc.*/SM8450/";; *) echo {state["maker"]};; esac; }}; '
        )
        script = on_phone(script).replace(
            "grep MemTotal /proc/meminfo", "echo MemTotal: 8000000 kB"
        )
        # What runs on a phone outlives adb.
        done = subprocess.run(["sh", "-c", facts + script], capture_output=True, check=False)
        sys.stdout.buffer.write(done.stdout)
        sys.stderr.buffer.write(done.stderr)
        sys.exit(done.returncode)
    case _:
        sys.exit(f"adb: unknown command {arguments}")
