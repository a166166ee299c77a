#!/usr/bin/env python3
"""Times long calls and long sessions on a `guardsmith serve` of its own, on loopback.

Arguments after `--` go to `serve`. Example: long_checks.py -- --guard runs/quickstart/guard
"""

import argparse
import itertools
import json
import statistics
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from long_session import REQUEST, calls

Json = dict[str, Any]

ROOT = Path(__file__).resolve().parent.parent
REPEATS = 5


class Server:
    def __init__(self, url: str, pid: int) -> None:
        self.url, self.process = url, Path(f"/proc/{pid}")
        self.call_ids = itertools.count()
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def seconds(self, session: str, history: list[Json], candidates: list[Json]) -> float:
        check = {"request": REQUEST, "history": history, "candidates": candidates}
        body = json.dumps({"call_id": str(next(self.call_ids)), **check}).encode()
        url = f"{self.url}/v1/sessions/{session}/check"
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        start = time.perf_counter()
        with self.opener.open(request) as reply:
            answer = json.load(reply)
        if answer["decision"] == "fallback":
            raise SystemExit(f"error: the session ended, so nothing was scored: {answer}")
        return time.perf_counter() - start

    def report(self, what: str, seconds: float) -> None:
        """With the peak of resident memory since the last report."""
        lines = (self.process / "status").read_text().splitlines()
        kib = next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
        print(f"| {what} | {seconds:.2f} | {kib / 1024:.0f} |", flush=True)
        (self.process / "clear_refs").write_text("5")


def write_file(size: int) -> Json:
    code = "".join(path.read_text() for path in sorted((ROOT / "data/src").rglob("*.rs")))
    return {"tool": "write_file", "arguments": {"path": "all.rs", "content": code[:size]}}


def measure(server: Server) -> None:
    actions: list[Json] = []
    history: list[Json] = []
    for tool, arguments, result in itertools.islice(calls(read_only=False), 2000 + REPEATS):
        actions.append({"tool": tool, "arguments": arguments})
        history.append({**actions[-1], "observation": result})

    print("| check | seconds | peak MiB |\n| --- | --- | --- |")
    server.report("the first, a short one", server.seconds("first", [], actions[:1]))
    for number in (20, 2000):
        # The one before leaves the session as its own calls would have.
        places = range(number - 2, number - 1 + REPEATS)
        times = [server.seconds(f"of-{number}", history[:at], [actions[at]]) for at in places]
        server.report(f"a session's {number:,}th call", statistics.median(times[1:]))
    for kilobytes in (1, 10, 100):
        call = write_file(1000 * kilobytes)
        server.report(f"a call of {kilobytes} kB", server.seconds(f"{kilobytes}kB", [], [call]))

    with ThreadPoolExecutor() as pool:
        many = pool.submit(server.seconds, "many", history[:2000], actions[:64])
        waits: list[float] = []
        while not many.done():
            waits.append(server.seconds(f"beside-{len(waits)}", [], actions[:1]))
    server.report("64 candidates after 2,000 calls, among short checks", many.result())
    server.report(f"the slowest of those {len(waits)} short checks", max(waits))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/guardsmith")
    parser.add_argument("serve", nargs="+", help="options for `serve`, after --")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # No session may end, whatever the guard makes of these calls.
        policy = Path(folder, "policy.toml")
        policy.write_text("budget = { budget = 100000, cap = 1 }")
        command = [options.binary, "serve", "--listen", "127.0.0.1:0", "--policy", policy]
        command += ["--ledger", Path(folder, "ledger.sqlite"), *options.serve]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                ready = process.stdout.readline() if process.stdout else ""
                if not ready:
                    raise SystemExit("error: the server didn't start")
                measure(Server(ready.split()[-1], process.pid))
            finally:
                process.terminate()


if __name__ == "__main__":
    main()
