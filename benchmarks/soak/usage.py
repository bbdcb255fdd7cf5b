"""Two short runs: usage beside its clients' own counts over restarts, and a year of it shown."""

import asyncio
import contextlib
import datetime
import itertools
import json
import sqlite3
import time
from collections import Counter, defaultdict
from random import Random
from types import SimpleNamespace

import aiohttp

from benchmarks.soak.dialects import PATHS, body_of, reply_of
from benchmarks.soak.subject import echo_environment
from tests.support import config_file, serving

KEYS = ("one", "two", "three", "four")
PRICE = {"input": 3, "output": 15}
ENDINGS = ("terminate", "kill") * 3
# The gateway writes every two seconds.
MOST_SECONDS_LOST = 3
FIELDS = ("requests", "input_tokens", "output_tokens")


@contextlib.contextmanager
def _started(folder, environment, keys):
    models = {"m": {"engine": "echo", "slots": 16, "price": PRICE}}
    tables = [{"name": key, "key": key, "tokens_per_day": 2 * 10**9} for key in keys]
    config = config_file(folder, models, server={"api_keys": tables, "admin_keys": ["admin"]})
    with (
        (folder / "gateway.log").open("ab") as log,
        serving("--config", config, env=environment, stderr=log) as (gateway, process),
    ):
        gateway.http.headers["x-api-key"] = "admin"
        yield gateway, process


def usage_over_restarts(folder, seconds):
    """Each life of the gateway ends under traffic, by SIGTERM or by SIGKILL."""
    environment, random = echo_environment(folder), Random(0)
    problems, before, num_replies, lost_seconds = [], defaultdict(Counter), 0, [0.0]
    replies, ended_at, last_ending = [], 0.0, None
    for ending in (*ENDINGS, None):
        with _started(folder, environment, random.sample(KEYS, len(KEYS))) as (gateway, process):
            for row in gateway.http.get("/admin/usage?since=2d").raise_for_status().json()["rows"]:
                stored = Counter({name: row[name] for name in FIELDS})
                added, before[row["key"]] = stored - before[row["key"]], stored
                own = [(at, counts) for key, at, counts in replies if key == row["key"]]
                told = sum((counts for _, counts in own), Counter())
                cost = (row["input_tokens"] * 3 + row["output_tokens"] * 15) / 1e6
                problems += [f"a cost of {row['cost']} for {cost}"] * (
                    abs(row["cost"] - cost) > 1e-6
                )
                if last_ending == "terminate" and added != told:
                    problems.append(f"{row['key']} was told {told}, and {added} was stored")
                if last_ending == "kill" and (lost := own[added["requests"] :]):
                    lost_seconds.append(ended_at - lost[0][0])
            if replies and len(before) < len(KEYS):
                problems.append("a key has no usage")
            if last_ending := ending:
                life = seconds / len(ENDINGS) + random.uniform(0, 2)
                replies, ended_at = asyncio.run(
                    _traffic(gateway.url, life, getattr(process, ending))
                )
                num_replies += len(replies)
                process.wait(120)
    problems += ["a kill lost too much"] * (max(lost_seconds) > MOST_SECONDS_LOST)
    figures = f"{num_replies:,} replies over {len(ENDINGS)} restarts."
    return problems, f"{figures} A kill lost at most the last {max(lost_seconds):.1f} s."


async def _traffic(url, seconds, end_gateway):
    """Returns each whole reply's key, time and counts, and when the gateway was told to end."""
    replies, random = [], Random(0)

    async def client(session, key):
        with contextlib.suppress(aiohttp.ClientError):
            while True:
                api, stream = random.choice(list(PATHS)), random.random() < 0.5
                prompt = f"tag {random.randint(1, 40)} 0.001 finish"
                body, headers = body_of(api, "m", prompt, 30, stream), {"x-api-key": key}
                async with session.post(url + PATHS[api], json=body, headers=headers) as response:
                    data = await response.read()
                whole = SimpleNamespace(status=response.status, body=data, complete=True)
                reply = reply_of(api, whole, stream)
                assert reply.outcome == "ok", reply
                counts = Counter(
                    dict(zip(FIELDS, (1, reply.prompt, reply.completion), strict=True))
                )
                replies.append((key, time.monotonic(), counts))

    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as group:
        for key in KEYS * 4:
            group.create_task(client(session, key))
        await asyncio.sleep(seconds)
        end_gateway()
        ended_at = time.monotonic()
    return replies, ended_at


def a_year_of_usage(folder, _):
    """Each of 50 keys has used 5 models on every day. The dashboard asks for the first three."""
    keys = [f"key-{number}" for number in range(50)]
    with _started(folder, echo_environment(folder), keys) as (gateway, _):
        gateway.chat("tag 1 0 finish").raise_for_status()
        gateway.http.get("/admin/usage").raise_for_status()
        days = [str(datetime.date.today() - datetime.timedelta(n)) for n in range(365)]
        rows = itertools.product(days, keys, [f"model-{n}" for n in range(5)])
        file = folder / "home/state/database/state.sqlite"
        with contextlib.closing(sqlite3.connect(file)) as database, database:
            insert = "INSERT INTO usage VALUES (?, ?, ?, 'v', 9, 9000, 4000, 900, 90, 9.5, 0.25)"
            database.executemany(insert, rows)
        seconds = {}
        for by in ("day", "key", "variant", "day,key"):
            began = time.perf_counter()
            report = gateway.http.get(f"/admin/usage?since=365d&by={by}").json()
            seconds[by] = round(time.perf_counter() - began, 3)
    problems = ["rows are missing"] * (report["total"]["requests"] != 365 * 50 * 5 * 9 + 1)
    slowest = max(seconds["day"] + seconds["key"] + seconds["variant"], seconds["day,key"])
    return problems + ["it took over a second"] * (slowest > 1), f"seconds by {json.dumps(seconds)}"
