"""Put libtorch in the user's cache and print its folder.

It comes from PyTorch's wheels through pip, so it arrives wherever pip works. With no GPU in the
machine or its Slurm cluster, it keeps only the 500 MB that the CPU needs, and the headers with
which the CUDA code compiles.
"""

from __future__ import annotations

import argparse
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from zipfile import ZipFile

TORCH_VERSION = "2.11.0"
# libtorch_cpu links to these two even where there is no GPU.
CUDA_RUNTIME_WHEELS = ["nvidia-cuda-runtime==13.0.96", "nvidia-cuda-cupti==13.0.85"]
HEADER_WHEELS = [CUDA_RUNTIME_WHEELS[0], "nvidia-cuda-crt==13.0.88", "nvidia-nccl-cu13==2.28.9"]
# No wheel that PyTorch itself installs has this one. It is extracted last.
LAST_HEADER = "nvidia/cu13/include/crt/host_config.h"
CPU_LIBRARIES = {
    "libtorch.so",
    "libtorch_cpu.so",
    "libc10.so",
    "libgomp.so.1",
    "libcudart.so.13",
    "libcupti.so.13",
}
# Only the wheels' C++ parts are used, so the local Python's version is of no concern.
ANY_PYTHON = ["--only-binary=:all:", "--python-version", "3.11"]


def output_of(*command: str) -> str:
    """What a command prints, or nothing if it is missing, fails or hangs."""
    try:
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=30
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def has_gpu() -> bool:
    """A cluster's login node has none itself, but what is built there runs on nodes that do."""
    return "GPU" in output_of("nvidia-smi", "-L") or "gpu:" in output_of(
        "sinfo", "--noheader", "--format=%G"
    )


def pip(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", *arguments]
    if subprocess.run(command, stdout=sys.stderr, check=False).returncode != 0:
        sys.exit(
            f"error: pip could not fetch PyTorch {TORCH_VERSION}. Mend the fault above, "
            "or set LIBTORCH to the `torch` folder of an installed copy."
        )


@contextmanager
def wheel_members(requirements: list[str], scratch: Path) -> Iterator[list[tuple[ZipFile, str]]]:
    """Downloads wheels into a temporary folder within `scratch`, and lists each one's files."""
    with tempfile.TemporaryDirectory(dir=scratch) as wheels, ExitStack() as opened:
        pip("download", "--no-deps", "--dest", wheels, *ANY_PYTHON, *requirements)
        archives = [opened.enter_context(ZipFile(wheel)) for wheel in Path(wheels).glob("*.whl")]
        yield [(archive, member) for archive in archives for member in archive.namelist()]


def fetch_cpu_subset(destination: Path) -> None:
    requirements = [f"torch=={TORCH_VERSION}", *CUDA_RUNTIME_WHEELS]
    libraries = destination / "torch" / "lib"
    libraries.mkdir(parents=True)
    with wheel_members(requirements, destination.parent) as members:
        for archive, member in members:
            name = Path(member).name
            if member.startswith("torch/include/"):
                archive.extract(member, destination)
            elif name in CPU_LIBRARIES:
                with archive.open(member) as source, (libraries / name).open("wb") as copy:
                    shutil.copyfileobj(source, copy)


def fetch_cuda_headers(destination: Path) -> None:
    with wheel_members(HEADER_WHEELS, destination.parent) as members:
        for archive, member in sorted(members, key=lambda found: found[1] == LAST_HEADER):
            if "/include/" in member:
                archive.extract(member, destination)


def fetch_cuda_build(destination: Path) -> None:
    pip("install", "--target", str(destination), *ANY_PYTHON, f"torch=={TORCH_VERSION}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path, help="the folder that keeps downloads")
    cache: Path = parser.parse_args().cache.absolute()
    # Once fetched, the CUDA build stays in use, also where machines share a home folder.
    has_cuda = (cache / f"libtorch-{TORCH_VERSION}-cuda").exists()
    flavour = os.environ.get("GUARDSMITH_LIBTORCH") or ("cuda" if has_cuda or has_gpu() else "cpu")
    if flavour not in ("cpu", "cuda"):
        sys.exit(f"error: GUARDSMITH_LIBTORCH is {flavour!r}; set it to cpu or cuda, or unset it")

    folder = cache / f"libtorch-{TORCH_VERSION}-{flavour}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "libtorch.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            print(f"Fetching libtorch {TORCH_VERSION} ({flavour}) into {folder}", file=sys.stderr)
            partial = folder.with_name(folder.name + ".partial")
            shutil.rmtree(partial, ignore_errors=True)
            (fetch_cuda_build if flavour == "cuda" else fetch_cpu_subset)(partial)
            partial.rename(folder)
        if not (folder / LAST_HEADER).exists():
            print(f"Fetching the headers of CUDA and NCCL into {folder}", file=sys.stderr)
            fetch_cuda_headers(folder)
    print(folder / "torch")


if __name__ == "__main__":
    main()
