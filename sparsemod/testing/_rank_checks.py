"""Runs the checks that need several processes. They talk over loopback only."""

from __future__ import annotations

import functools
import os
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from sparsemod.testing._checks import CHECKS, Skipped

_SECONDS = 60


def run_check(name: str, backend: str, devices: tuple[torch.device, ...]) -> str:
    if not devices:
        raise Skipped("it needs a GPU")
    if not (dist.is_available() and dist.is_backend_available(backend)):
        raise Skipped(f"this PyTorch has no {backend}")
    passed, cause = _run_all(backend, devices)
    place = list(CHECKS).index(name)
    if place > passed:
        raise Skipped("the ranks ended at an earlier check")
    if place == passed:
        raise RuntimeError(cause)
    return f"{len(devices)} rank(s)"


@functools.cache
def _run_all(backend: str, devices: tuple[torch.device, ...]) -> tuple[int, str]:
    """How many checks passed, and why the next did not. One launch serves all, as it is slow."""
    with tempfile.TemporaryDirectory() as name:
        folder, cause = Path(name), ""
        ranks = torch.multiprocessing.start_processes(
            _join, (backend, devices, folder), len(devices), join=False, daemon=True
        )
        deadline = time.monotonic() + 2 * _SECONDS
        try:
            while not (cause or ranks.join(timeout=1)):
                if time.monotonic() > deadline:
                    cause = f"the ranks did not finish in {2 * _SECONDS} s"
        except torch.multiprocessing.ProcessRaisedException as error:
            # Of the rank's traceback, only the lines at its end are not indented.
            raised = str(error).rpartition("\n  ")[2].partition("\n")[2]
            cause = f"rank {error.error_index} raised {raised}"
        except torch.multiprocessing.ProcessExitedException as error:
            cause = str(error)
        finally:
            for process in ranks.processes:
                process.kill()
        return len(list(folder.glob("*.passed"))), cause


def _join(rank: int, backend: str, devices: tuple[torch.device, ...], folder: Path) -> None:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    if sys.platform != "win32":
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    if devices[rank].type == "cuda":
        torch.cuda.set_device(devices[rank])
    store = (folder / "store").as_uri()
    dist.init_process_group(backend, store, timedelta(seconds=_SECONDS), len(devices), rank)
    for at, check in enumerate(CHECKS.values()):
        check(devices[rank], folder)
        dist.barrier()
        (folder / f"{at}.passed").touch()
    dist.destroy_process_group()
    os._exit(0)  # A thread of gloo that outlives the interpreter can abort the process.
