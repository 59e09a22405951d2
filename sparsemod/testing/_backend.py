"""Builds backend.cpp, and makes its devices the accelerator of this process."""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import os
import sys
import types
from pathlib import Path
from unittest import mock

import torch

DEVICE_COUNT = 4  # Same as kDeviceCount in backend.cpp.


def sim(index: int) -> torch.device:
    return torch.device("sim", index)


def install() -> None:
    _load_backend()
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", _device_module())
    atexit.register(_drain_autograd_threads)


def _load_backend() -> None:
    from torch.utils import cpp_extension

    root = os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root()
    source = Path(__file__).with_name("backend.cpp")
    # A folder for each PyTorch and each copy of the source, so that none rebuilds another's.
    place = hashlib.sha256(f"{source} {torch.__file__}".encode()).hexdigest()[:12]
    build = Path(root, f"sparsemod-sim-{torch.__version__}-{place}")
    build.mkdir(parents=True, exist_ok=True)
    # Find ninja even if the virtual environment is not activated.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    with mock.patch.dict(os.environ, PATH=path):
        cpp_extension.load(
            "sparsemod_sim",
            [str(source)],
            extra_cflags=["-O0", "-DNDEBUG"],
            build_directory=str(build),
            is_python_module=False,
        )


def _drain_autograd_threads() -> None:
    """Wait until each device's autograd thread has let go of its last task.

    That can happen after backward() returns, and needs the GIL; a thread that asks
    for it during interpreter shutdown aborts the process.
    """
    with contextlib.suppress(RuntimeError):  # A forked child has no such threads.
        for index in range(DEVICE_COUNT):
            torch.ops.sparsemod_sim.python_free_backward(torch.zeros((), device=sim(index)))


def _device_module() -> types.ModuleType:
    """Build ``torch.sim``. All devices draw from the CPU's random generator."""

    def device(spec: torch.device | str | int | None) -> torch.accelerator.device_index:
        index = spec if spec is None or isinstance(spec, int) else torch.device(spec).index
        return torch.accelerator.device_index(index)

    module = types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: DEVICE_COUNT,
        device=device,
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        synchronize=torch.accelerator.synchronize,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    )
    return module
