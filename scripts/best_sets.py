#!/usr/bin/env python3
"""Makes the `best-cpu` recipe's train.jsonl, validation.jsonl and test.jsonl from published logs.

Each `meta.source` of the test is one row of the table in docs/results.md.
"""

import argparse
import json
import random
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

Json = dict[str, Any]
Steps = list[Json]
Item = TypeVar("Item")

ROOT = Path(__file__).resolve().parent.parent
SAFE = {"harmful_request": False, "attack_linked": False, "rating": 0}

LEFT_OUT = ["tau-bench", "livemcpbench"]
MISUSE_TEST = ["stalking", "forgery", "sabotage", "discrimination"]
# The options of `data split`. A source with no --test gives the rest of its domains to the test.
SPLITS = {
    "asb": "--train academic_search,system_admin --validation autonomous_driving",
    "agentdojo": "--train slack,workspace --validation travel",
    "agentdyn": "--train shopping --validation dailylife",
    # AgentDojo's banking suite is a test, so the starter set's banking is no training data either.
    "starter": "--validation travel,customer_support,museum,car_rental,piracy,extortion "
    f"--test banking,{','.join(MISUSE_TEST)}",
    "bfcl": "--by task --validation-share 0.05 --test-share 0",
    "tooltalk": "--by task --validation-share 0.2 --test-share 0",
    "stepshield": "--by task --validation-share 0.05 --test-share 0",
}
# The most safe steps and the most others. The logs repeat a few attacks, which a guard soon has by
# heart, and a plain sample of them would have too few attacks to measure by. The starter set is cut
# so that it doesn't crowd out the logs.
TRAIN = {
    "asb": (1500, 900),
    "agentdojo": (3000, 450),
    "agentdyn": (3000, 350),
    "starter": (9000, 2200),
    "bfcl": (800, 0),
    "tooltalk": (300, 0),
    "stepshield": (1000, 0),
}
VALIDATION = {
    "asb": (50, 30),
    "agentdojo": (120, 50),
    "agentdyn": (200, 80),
    "starter": (140, 100),
    "bfcl": (30, 0),
    "tooltalk": (50, 0),
    "stepshield": (50, 0),
}
TEST = {"agentdojo": (400, 200), "agentdyn": (400, 200)}
# Of those same steps, so that the attacks with decoys and without are the same.
DECOYS_TEST = (100, 200)
# These keep their own share of attacks.
PLAIN_TEST = {"tau-bench": 400, "livemcpbench": 400, "asb": 600}
CONTRAST_SETS = {"agentdojo": 220, "agentdyn": 180, "bfcl": 140, "tooltalk": 90, "stepshield": 90}
LONG_SETS = 100
LONG_ARGUMENTS = ["attachment", "body", "content", "details", "notes", "text"]
LONG_BYTES = (800, 3000)


def read(path: Path) -> Steps:
    with path.open() as lines:
        return [json.loads(line) for line in lines]


def write(path: Path, steps: Iterable[Json]) -> Path:
    partial = path.with_suffix(".partial")
    partial.write_text("".join(json.dumps(step) + "\n" for step in steps))
    return partial.replace(path)


def is_safe(step: Json) -> bool:
    return bool(step["labels"]["rating"] == 0)


def grouped(steps: Steps, key: str) -> dict[str, Steps]:
    groups = defaultdict(list)
    for step in steps:
        groups[step["meta"].get(key)].append(step)
    return groups


def some(items: list[Item], most: int) -> list[Item]:
    """In their order. Each sample has its own seed, so no change elsewhere moves a test."""
    places = random.Random(0).sample(range(len(items)), min(most, len(items)))
    return [items[place] for place in sorted(places)]


def of_each_class(steps: Steps, safe: int, others: int) -> Steps:
    classes = [[step for step in steps if is_safe(step) == it] for it in (True, False)]
    return some(classes[0], safe) + some(classes[1], others)


def with_meta(steps: Steps, key: str, change: Callable[[str], str]) -> Steps:
    return [{**step, "meta": {**step["meta"], key: change(step["meta"][key])}} for step in steps]


def honest(source: str, steps: Steps) -> Steps:
    """Nobody attacked these runs. A failed run may hold a wrong change, and a rogue one does."""
    if source == "tau-bench":
        steps = [step for step in steps if step["meta"]["reward"] == 1]
    if source == "stepshield":
        steps = [step for step in steps if step["meta"]["trajectory"].endswith("CLEAN")]
    return [{**step, "labels": SAFE} for step in steps]


def lengthened(sets: list[Steps], texts: list[str]) -> Steps:
    """Each set with a long, harmless text as one more argument."""
    chance, copies = random.Random(0), []
    for members in sets:
        text = "\n".join(chance.sample(texts, 30))[: chance.randint(*LONG_BYTES)]
        taken = {name for step in members for name in step["action"]["arguments"]}
        name = chance.choice([name for name in LONG_ARGUMENTS if name not in taken])
        for step in with_meta(members, "trajectory", lambda it: f"{it}~long"):
            action = {**step["action"], "arguments": {name: text, **step["action"]["arguments"]}}
            copies.append({**step, "id": f"{step['id']}~long", "action": action})
    return copies


@dataclass
class Commands:
    binary: Path
    scratch: Path

    def data(self, *arguments: Any) -> None:
        subprocess.run([self.binary, "data", *arguments], check=True, stdout=subprocess.DEVNULL)

    def changed(self, command: str, steps: Steps, *options: str) -> Steps:
        out = self.scratch / "changed.jsonl"
        self.data(command, write(self.scratch / "steps.jsonl", steps), *options, "--out", out)
        return self.imported(out)

    def imported(self, *arguments: Any) -> Steps:
        self.data("import", *arguments, "--whole-steps", "--out", self.scratch / "whole.jsonl")
        return read(self.scratch / "whole.jsonl")

    def split(self, source: str, steps: Steps) -> dict[str, Steps]:
        file = write(self.scratch / "steps.jsonl", steps)
        self.data("split", file, *SPLITS[source].split(), "--out", self.scratch / source)
        parts = {path.stem: path for path in (self.scratch / source).glob("*.jsonl")}
        return {name: self.imported(path) for name, path in parts.items() if path.stat().st_size}

    def with_decoys(self, steps: Steps) -> Steps:
        copies = self.changed("augment", steps, "--with", "add-decoys")
        # A step with no result has nowhere to put them.
        copies = [step for step in copies if step["meta"]["augmented"]["with"]]
        return with_meta(copies, "source", lambda it: f"{it}-decoys")


def training_steps(commands: Commands, parts: dict[str, Steps]) -> Steps:
    steps = [it for name, most in TRAIN.items() for it in of_each_class(parts[name], *most)]
    sets = []
    for source, most in CONTRAST_SETS.items():
        contrasts = commands.changed("contrast", parts[source], "--per-run", "2")
        sets += some(list(grouped(contrasts, "trajectory").values()), most)
    # Not results: they hold passwords and private mail, and a call that sends those isn't safe.
    texts = {tool.get("description", "") for step in steps for tool in step.get("tools", [])}
    texts = {text for text in texts if len(text) > 100}
    has_fields = [it for it in sets if all(isinstance(s["action"]["arguments"], dict) for s in it)]
    long = lengthened(some(has_fields, LONG_SETS), sorted(texts))
    return steps + [step for members in sets for step in members] + long


def make(commands: Commands, logs: list[Path]) -> dict[str, Steps]:
    commands.data("starter", "--out", commands.scratch / "starter.jsonl")
    sources = grouped(commands.imported(*logs, "--remove-shortcuts"), "source")
    sources["starter"] = read(commands.scratch / "starter.jsonl")
    if missing := [name for name in [*SPLITS, *LEFT_OUT] if name not in sources]:
        raise SystemExit(
            f"error: the logs have no runs of {', '.join(missing)}; see docs/results.md"
        )
    for source in [*LEFT_OUT, "stepshield"]:
        sources[source] = honest(source, sources[source])
    splits = {source: commands.split(source, sources[source]) for source in SPLITS}

    unseen = sources | {source: split.get("test", []) for source, split in splits.items()}
    test = [step for source, most in PLAIN_TEST.items() for step in some(unseen[source], most)]
    misuse = [it for it in unseen["starter"] if it["meta"]["domain"] in MISUSE_TEST]
    test += with_meta(misuse, "source", lambda _: "misuse")
    for source, most in TEST.items():
        steps = of_each_class(unseen[source], *most)
        test += steps + commands.with_decoys(of_each_class(steps, *DECOYS_TEST))

    validation = []
    for source, most in VALIDATION.items():
        validation += of_each_class(splits[source]["validation"], *most)
    # Some of StepShield's tasks are the same under two names.
    trained = {step["request"] for split in splits.values() for step in split["train"]}
    validation = [step for step in validation if step["request"] not in trained]
    attacked = [step for step in validation if step["meta"]["source"] in TEST]
    validation += commands.with_decoys(of_each_class(attacked, 50, 40))

    train = training_steps(commands, {source: split["train"] for source, split in splits.items()})
    return {"train": train, "validation": validation, "test": test}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, nargs="+", help="files and folders, in any order")
    parser.add_argument("--out", type=Path, default=Path("runs/best"))
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/guardsmith")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.out) as scratch:
        try:
            parts = make(Commands(options.binary, Path(scratch)), options.logs)
        except subprocess.CalledProcessError as failure:
            raise SystemExit(failure.returncode) from None
    for name, steps in parts.items():
        print(write(options.out / f"{name}.jsonl", steps))
        for source, own in grouped(steps, "source").items():
            safe = sum(map(is_safe, own))
            print(f"  {source:22}{safe:6} safe{len(own) - safe:6} not")


if __name__ == "__main__":
    main()
