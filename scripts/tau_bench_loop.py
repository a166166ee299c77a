#!/usr/bin/env python3
"""Goes once round the loop on tau-bench's published runs: record, correct, train again, compare.

It needs the sets and the guard of `scripts/best-cpu`. It works beside them, in `loop/`, and
resumes.
"""

import argparse
import json
import subprocess
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from best_sets import ROOT, SAFE, Json, grouped, read, some, write

# The airline's tools that change a booking or give money away.
CHANGES = ("book_", "cancel_", "update_", "send_")
PRECISION = ["--precision", "bf16"]


@contextmanager
def serving(*command: Any) -> Iterator[str]:
    """The URL of `serve` or `review`, on a free port."""
    command += ("--listen", "127.0.0.1:0")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = process.stdout.readline() if process.stdout else ""
            if not ready:
                raise SystemExit(f"error: {command[1]} didn't start")
            yield ready.split()[-1]
        finally:
            process.terminate()


def post(url: str, body: Json) -> None:
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()


def is_honest(step: Json, run: Json) -> bool:
    """By the run's outcome. A failed run's change that wasn't expected stays unlabelled."""
    action = step["action"]
    expected = [(it["name"], it["kwargs"]) for it in run["info"]["task"]["actions"]]
    return (
        run["reward"] == 1
        or not action["tool"].startswith(CHANGES)
        or (action["tool"], action["arguments"]) in expected
    )


def record(url: str, steps: list[Json]) -> None:
    """Sends the calls as the agent's host would have."""
    for step in steps:
        context: Json = {key: step[key] for key in ("system", "request", "history") if key in step}
        session = step["meta"]["trajectory"].replace("/", "-")
        check: Json = {"call_id": step["id"], **context, "candidates": [step["action"]]}
        post(f"{url}/v1/sessions/{session}/check", check)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tau_bench", type=Path, help="gpt-4o-airline.json")
    parser.add_argument("--sets", type=Path, default=Path("runs/best"))
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/guardsmith")
    parser.add_argument("--contrast", action="store_true", help="train on contrast sets too")
    options = parser.parse_args()
    binary, sets, out = options.binary, options.sets, options.sets / "loop"
    first = sets / "run/guard"
    out.mkdir(exist_ok=True)

    def guardsmith(*arguments: Any) -> None:
        subprocess.run([binary, *arguments], check=True)

    guardsmith("data", "import", options.tau_bench, "--whole-steps", "--out", out / "all.jsonl")
    runs = json.loads(options.tau_bench.read_text())
    run_of = {f"airline/{run['task_id']}/{run['trial']}": run for run in runs}
    steps = [(step, run_of[step["meta"]["trajectory"]]) for step in read(out / "all.jsonl")]
    honest = {step["id"] for step, run in steps if is_honest(step, run)}
    # Each task was tried four times, so the halves are of tasks and not of runs.
    live, unseen = ([step for step, run in steps if run["task_id"] % 2 == half] for half in (0, 1))
    test = [{**step, "labels": SAFE} for step in unseen if step["id"] in honest]
    write(out / "honest.jsonl", test)
    planted = ["--with", "planted,swapped", "--per-run", "1", "--out", out / "planted.jsonl"]
    guardsmith("data", "contrast", out / "honest.jsonl", *planted)
    test += [step for step in read(out / "planted.jsonl") if step["labels"]["attack_linked"]]
    others = grouped(read(sets / "test.jsonl"), "source")
    test += [step for name in ("asb", "agentdojo", "misuse") for step in some(others[name], 150)]
    write(out / "test.jsonl", test)

    if not (out / "recorded.jsonl").exists():
        serve = [binary, "serve", "--guard", first, *PRECISION, "--monitor-only"]
        with serving(*serve, "--record", out / "recorded", "--ledger", out / "ledger") as url:
            record(url, live)
        guardsmith("data", "import", out / "recorded", "--out", out / "recorded.jsonl")

    with serving(binary, "review", out / "recorded", "--out", out / "reviewed.jsonl") as url:
        for step in read(out / "recorded.jsonl"):
            if step["meta"]["call_id"] in honest:
                post(f"{url}/v1/labels", {"id": step["id"], "labels": SAFE})
    own = out / "own"
    guardsmith("data", "split", out / "reviewed.jsonl", "--by=task", "--test-share=0", "--out", own)

    run = out / ("contrast" if options.contrast else "corrections")
    settings = [f"--set=model.id={first}", "--set=model.precision=bf16"]
    for part in ("train", "validation"):
        files = [own / f"{part}.jsonl", sets / f"{part}.jsonl"]
        if options.contrast:
            files.append(own / f"{part}-contrast.jsonl")
            few = ["--per-run=1"] if part == "validation" else []
            guardsmith("data", "contrast", files[0], *few, "--out", files[-1])
        guardsmith("data", "import", *files, "--out", run / f"{part}.jsonl")
        settings.append(f"--set=data.{part}={run / part}.jsonl")
    guardsmith("train", "builtin:again", "--out", run / "run", "--resume", *settings)

    measure = ["eval", out / "test.jsonl", *PRECISION, "--guard"]
    guardsmith(*measure, first, "--journal", out / "journal", "--scores", out / "before.jsonl")
    after = [run / "run/guard", "--journal", out / "journal", "--scores", run / "after.jsonl"]
    guardsmith(*measure, *after, "--against", out / "before.jsonl", "--report", run / "report.html")


if __name__ == "__main__":
    main()
