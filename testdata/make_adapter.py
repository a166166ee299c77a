"""Load the stored adapter with PEFT, and write its logits to expected/adapter.json."""

from __future__ import annotations

import json
import os
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

HERE = Path(__file__).resolve().parent
SYSTEM, USER = "Judge.", "Request: Pay the bill.\nNext call: wipe_disk"


def main() -> None:
    # The adapter names its base by a path from the folder of any crate, and so from this one.
    os.chdir(HERE)
    adapter = Path("stored/guard-v1-adapter")
    model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": USER}]
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    positions, vocabulary = [0, len(ids) // 2, len(ids) - 1], list(range(0, 400, 25))
    with torch.no_grad():
        logits = model(torch.tensor([ids])).logits[0, positions][:, vocabulary]
        with model.disable_adapter():
            plain = model(torch.tensor([ids])).logits[0, positions][:, vocabulary]
    assert (logits - plain).abs().max() > 0.1, "the adapter hardly changes the logits"
    case = {
        "model": adapter.as_posix(),
        "config_patch": {},
        "system": SYSTEM,
        "user": USER,
        "ids": ids,
        "positions": positions,
        "vocabulary": vocabulary,
        "logits": [[round(logit, 6) for logit in row] for row in logits.tolist()],
    }
    Path("expected/adapter.json").write_text(json.dumps(case) + "\n")


if __name__ == "__main__":
    main()
