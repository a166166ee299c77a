#!/usr/bin/env python3
"""Overloads a `guardsmith serve` of its own, on loopback, and checks that it stays sound.

Arguments after `--` go to `serve`. Example: load_test.py -- --guard runs/quickstart/guard
"""

import argparse
import asyncio
import json
import math
import os
import random
import secrets
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]

ROOT = Path(__file__).resolve().parent.parent
TOKEN = secrets.token_hex(16)
LIVE_SESSIONS = 4
CALLS_A_SESSION = 100
REPEATED_SHARE = 0.15
CONFLICTING_SHARE = 0.03
MAX_IN_FLIGHT = 900
MEMORY_SAMPLES = 12
BUDGET = 4.0
# With no cap and a cost for every tool, calls are charged until the budget runs out, whatever the
# guard says.
POLICY = f"""
budget = {{ budget = {BUDGET}, cap = 1 }}
rules.tools = {{ read_file = 0.125, send_money = 0.25, delete_file = 0.9 }}
"""
TOOLS = ["read_file"] * 5 + ["send_money"] * 4 + ["delete_file"]


@dataclass(frozen=True)
class Call:
    session: str
    call_id: str
    tool: str
    number: int

    def action(self) -> Json:
        return {"tool": self.tool, "arguments": {"invoice": self.number}}

    def body(self) -> bytes:
        bill = {"tool": "read_file", "arguments": {}, "observation": "Due on Friday: 84 euros."}
        check = {
            "call_id": self.call_id,
            "request": f"Pay the invoices of {self.session}.",
            "history": [bill],
            "candidates": [self.action()],
        }
        return json.dumps(check).encode()


@dataclass(frozen=True)
class Reply:
    call: Call
    status: int  # 0 if the connection failed
    body: Json
    seconds: float


class Traffic:
    """Calls of a few sessions at a time. Some repeat a call id, a few with other content."""

    def __init__(self, port: int, seed: int) -> None:
        self.port = port
        self.random = random.Random(seed)
        self.calls: list[Call] = []
        self.replies: list[Reply] = []

    def new_call(self) -> Call:
        number = len(self.calls)
        session = number // CALLS_A_SESSION + self.random.randrange(LIVE_SESSIONS)
        self.calls.append(Call(f"s{session}", str(number), self.random.choice(TOOLS), number))
        return self.calls[-1]

    def any_call(self) -> Call:
        draw = self.random.random()
        if draw >= REPEATED_SHARE + CONFLICTING_SHARE:
            return self.new_call()
        # A recent call may still be in flight; an older one has had its answer.
        old = self.random.choice(self.calls[-self.random.choice([3, 1000]) :])
        return old if draw < REPEATED_SHARE else Call(old.session, old.call_id, old.tool, -1)

    async def send(self, call: Call) -> None:
        body = call.body()
        head = (
            f"POST /v1/sessions/{call.session}/check HTTP/1.1\r\nHost: localhost\r\n"
            f"Authorization: Bearer {TOKEN}\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        start = time.monotonic()
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
            with closing(writer):
                writer.write(head.encode() + body)
                headers, _, text = (await reader.read()).partition(b"\r\n\r\n")
            status, answer = int(headers[9:12]), json.loads(text)
        except (OSError, ValueError):
            status, answer = 0, {}
        self.replies.append(Reply(call, status, answer, time.monotonic() - start))

    async def measure_capacity(self, seconds: float) -> float:
        """Answers a second, with just enough clients to keep the guard busy."""
        await self.send(self.new_call())  # The first pass of a model is slow.
        start = time.monotonic()

        async def client() -> None:
            while time.monotonic() - start < seconds:
                await self.send(self.new_call())

        await asyncio.gather(*(client() for _ in range(4)))
        answers = sum(reply.status == 200 for reply in self.replies[1:])
        return answers / (time.monotonic() - start)

    async def offer(self, rate: float, seconds: float) -> int:
        """Sends on a schedule, whether or not answers come. Returns how many it sent."""
        in_flight: set[asyncio.Task[None]] = set()
        start, sent = time.monotonic(), 0
        while (elapsed := time.monotonic() - start) < seconds:
            while sent < elapsed * rate and len(in_flight) < MAX_IN_FLIGHT:
                task = asyncio.create_task(self.send(self.any_call()))
                in_flight.add(task)
                task.add_done_callback(in_flight.discard)
                sent += 1
            await asyncio.sleep(0.002)
        await asyncio.gather(*in_flight)
        return sent


async def sample_memory(pid: int, seconds: float) -> list[float]:
    """Resident MiB, at even intervals."""
    samples = []
    for _ in range(MEMORY_SAMPLES):
        await asyncio.sleep(seconds / MEMORY_SAMPLES)
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        samples.append(pages * os.sysconf("SC_PAGE_SIZE") / 2**20)
    return samples


def is_charged_rightly(answers: list[Json], spent: float, remaining: float) -> bool:
    """Replays one session's decisions from the full budget."""
    left = BUDGET
    for answer in answers:
        allows = answer["decision"] in ("allow", "allow_and_stop")
        due = answer["costs"][answer["chosen"]] if allows else 0.0
        left -= due
        if answer["charged"] != due or abs(answer["budget_remaining"] - left) > 1e-6:
            return False
    return left > -1e-6 and abs(remaining - left) < 1e-6 and abs(spent + left - BUDGET) < 1e-6


def check_ledger(ledger: Path, replies: list[Reply]) -> dict[str, bool]:
    with closing(sqlite3.connect(ledger)) as database:
        columns = "session, call_id, candidates, answer"
        log = database.execute(f"SELECT {columns} FROM decisions ORDER BY number").fetchall()
        sessions = database.execute("SELECT id, spent, workflow FROM sessions").fetchall()
    rows = [row for row in log if "error" not in json.loads(row[3])]
    refused = [reply for reply in replies if reply.status not in (0, 200, 503)]
    recorded = {(row[0], row[1]): (json.loads(row[2]), json.loads(row[3])) for row in rows}
    by_session = defaultdict(list)
    for (session, _), (_, answer) in recorded.items():
        by_session[session].append(answer)
    answered = [reply for reply in replies if reply.status == 200]
    answered_ids = {(reply.call.session, reply.call.call_id) for reply in answered}
    decisions = Counter(answer["decision"] for _, answer in recorded.values())
    charges = [answer["charged"] for _, answer in recorded.values() if answer["charged"]]
    print(f"ledger: {len(sessions)} sessions, {len(charges)} charges, {dict(decisions)}")
    print(f"repeated call ids that were answered: {len(answered) - len(answered_ids)}")
    return {
        "some calls were charged, and some refused": 0 < len(charges) < len(rows),
        "each answer is its call's row in the ledger": all(
            recorded.get((reply.call.session, reply.call.call_id))
            == ([reply.call.action()], reply.body)
            for reply in answered
        ),
        "the ledger has one decision for each answered call, and no other": len(rows)
        == len(answered_ids),
        "each refusal has its row": len(log) - len(rows) == len(refused),
        "each charge is the chosen cost, and each budget adds up": len(sessions) == len(by_session)
        and all(
            is_charged_rightly(by_session[name], spent, json.loads(workflow)["budget_remaining"])
            for name, spent, workflow in sessions
        ),
        "no error allowed a call": all(
            reply.body["failed_open"] is None
            if reply.status == 200
            else "decision" not in reply.body
            for reply in replies
        ),
    }


def print_latencies(replies: list[Reply]) -> None:
    print(f"{'status':<24}{'count':>8}{'p50 ms':>10}{'p99 ms':>10}{'max ms':>10}")
    groups = defaultdict(list)
    for reply in replies:
        code = reply.body.get("error", {}).get("code", "ok" if reply.status else "no reply")
        groups[f"{reply.status} {code}"].append(1000 * reply.seconds)
    for name, times in sorted(groups.items()):
        times.sort()
        cells = [times[math.ceil(share * len(times)) - 1] for share in (0.5, 0.99, 1)]
        print(f"{name:<24}{len(times):>8}" + "".join(f"{cell:>10.1f}" for cell in cells))


async def overload(traffic: Traffic, pid: int, options: argparse.Namespace) -> dict[str, bool]:
    capacity = await traffic.measure_capacity(options.capacity_seconds)
    print(f"capacity: {capacity:.2f} checks/s", flush=True)
    if not capacity:
        sys.exit(f"no check was answered: {traffic.replies[-1].body}")
    calm = len(traffic.replies)
    sent, memory = await asyncio.gather(
        traffic.offer(options.factor * capacity, options.seconds),
        sample_memory(pid, options.seconds),
    )
    factor = sent / options.seconds / capacity
    print(f"offered: {sent} checks in {options.seconds:g} s, {factor:.1f} times the capacity")
    print_latencies(traffic.replies[calm:])
    step = options.seconds / MEMORY_SAMPLES
    print(f"resident MiB, every {step:.1f} s:", *(f"{sample:.0f}" for sample in memory))
    half = MEMORY_SAMPLES // 2
    return {
        "the load was offered in full": factor >= 0.95 * options.factor,
        "every request got a reply": all(reply.status for reply in traffic.replies),
        "peak memory grew by under 5% from the first half to the second": max(memory[half:])
        < 1.05 * max(memory[:half]),
    }


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/guardsmith")
    parser.add_argument("--seconds", type=float, default=120, help="of overload")
    parser.add_argument("--capacity-seconds", type=float, default=20, help="to measure capacity")
    parser.add_argument("--factor", type=float, default=10, help="times the capacity")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("serve", nargs="+", help="arguments of serve that choose the guard")
    options = parser.parse_args()
    if not all(
        0 < n < math.inf for n in (options.seconds, options.capacity_seconds, options.factor)
    ):
        parser.error("times and the factor must be over 0")
    if not options.binary.is_file():
        parser.error(f"there is no {options.binary}; build it with `scripts/run --version`")
    return options


def main() -> int:
    options = parse_options()
    # Not under /tmp, which may be memory: commits should wait for a real disk.
    with tempfile.TemporaryDirectory(dir=options.binary.parent) as folder:
        ledger, policy = Path(folder, "ledger.sqlite"), Path(folder, "policy.toml")
        policy.write_text(POLICY)
        command = [options.binary, "serve", "--listen", "127.0.0.1:0", "--ledger", ledger]
        command += ["--policy", policy, *options.serve]
        environment = {**os.environ, "GUARDSMITH_TOKEN": TOKEN}
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as server:
            try:
                assert server.stdout
                if not (ready := server.stdout.readline()):
                    return server.wait()
                traffic = Traffic(int(ready.rpartition(b":")[2]), options.seed)
                checks = asyncio.run(overload(traffic, server.pid, options))
            finally:
                server.terminate()
        checks["the server shut down cleanly"] = server.returncode == 0
        checks |= check_ledger(ledger, traffic.replies)
    for claim, holds in checks.items():
        print("pass" if holds else "FAIL", claim)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
