"""What the checks run on. As a program, it looks at a device and prints that as JSON."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np

# NVIDIA's datasheets: dense bf16, which is half of the figure "with sparsity".
DATASHEET_FLOPS = {
    "NVIDIA A100-SXM4-40GB": 312e12,
    "NVIDIA A100-SXM4-80GB": 312e12,
    "NVIDIA A100 80GB PCIe": 312e12,
    "NVIDIA H100 80GB HBM3": 989e12,
    "NVIDIA H100 PCIe": 756e12,
    "NVIDIA H200": 989e12,
    "NVIDIA L40S": 362e12,
}


@dataclass
class Machine:
    name: str
    gpus: int
    software: str
    matmul_flops: float

    def peak_flops(self) -> float:
        return DATASHEET_FLOPS.get(self.name, self.matmul_flops)

    def __str__(self) -> str:
        peak = f"{self.matmul_flops / 1e12:.3g} TFLOP/s, by a measured large matmul"
        if self.name in DATASHEET_FLOPS:
            peak = f"{self.peak_flops() / 1e12:.0f} TFLOP/s, by its datasheet ({peak})"
        return f"{max(self.gpus, 1)} x {self.name}, {self.software}. Peak: {peak}."


def best_flops(multiply: Callable[[], object], size: int) -> float:
    def seconds() -> float:
        started = time.perf_counter()
        multiply()
        return time.perf_counter() - started

    return 2 * size**3 / min(seconds() for _ in range(8))


def cpu(name: str) -> Machine:
    matrix = np.ones((1024, 1024), np.float32)
    return Machine(name, 0, "tiny shapes", best_flops(lambda: matrix @ matrix, len(matrix)))


def cuda() -> Machine:
    import torch

    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU; to run without one, pass --simulated")
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")

    def multiply() -> None:
        matrix @ matrix.T
        torch.cuda.synchronize()

    return Machine(
        torch.cuda.get_device_name(),
        torch.cuda.device_count(),
        f"PyTorch {torch.__version__}",
        best_flops(multiply, len(matrix)),
    )


if __name__ == "__main__":
    name = {"cpu": "CPU", "simulated": "simulated GPU, whose times mean nothing"}.get(sys.argv[1])
    print(json.dumps(asdict(cpu(name) if name else cuda())))
