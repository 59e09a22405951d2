"""``python -m sparsemod check``: what is installed, and a line for each check."""

from __future__ import annotations

import collections
import functools
import importlib.util
import platform
import sys
from collections.abc import Callable
from itertools import product

import torch

from sparsemod import _native
from sparsemod._kernels import triton
from sparsemod._patches import patch
from sparsemod._pattern.first_use import note_pattern
from sparsemod.testing import _checks, _rank_checks, _speed
from sparsemod.testing._checks import Skipped
from sparsemod.testing._switch import backends_of, using


def run(speed: bool = False) -> bool:
    """Print the report, with `speed` also timings, and return whether nothing failed."""
    accelerator = (
        torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    )
    count = torch.accelerator.device_count() if accelerator else 0
    accelerators = (
        [torch.device(accelerator.type, at) for at in range(count)] if accelerator else []
    )
    cpu = torch.device("cpu")
    print(f"sparsemod {_version()}, PyTorch {torch.__version__}")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    threads = _native.pool()[1] if _native.library else torch.get_num_threads()
    print(f"CPU backend: {_native.build}, {threads} threads")
    print(f"Accelerators: {', '.join(map(_describe, accelerators)) or 'none'}")

    checks: dict[str, Callable[[], str | None]] = {"wraps": _wraps}
    for device in (cpu, *accelerators):
        if device.type in triton.DEVICE_TYPES:
            checks[f"Triton's trial on {device}"] = functools.partial(_trial, device)
        for backend, (name, check) in product(backends_of(device), _checks.ON_EACH_BACKEND.items()):
            checks[f"{name} on {device}, {backend}"] = using(backend)(
                functools.partial(check, device)
            )
        for name, check in _checks.ON_EACH_DEVICE.items():
            checks[f"{name} on {device}"] = functools.partial(check, device)
    checks["DataParallel"] = functools.partial(_checks.data_parallel, accelerators)
    gpus = tuple(device for device in accelerators if device.type == "cuda")
    for backend, devices in {"gloo": (cpu, cpu), "NCCL": gpus[:2]}.items():
        for name in _checks.CHECKS:
            checks[f"{name} over {backend}"] = functools.partial(
                _rank_checks.run_check, name, backend.lower(), devices
            )

    outcomes = collections.Counter(_report(name, check) for name, check in checks.items())
    print(
        ", ".join(f"{outcomes[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))
    )
    for device in (accelerators or [cpu])[:1] if speed else ():
        print(f"\n{_speed.report(device)}")
    return not outcomes["failed"]


def _report(name: str, check: Callable[[], str | None]) -> str:
    try:
        outcome, remark = "passed", check()
    except Skipped as reason:
        outcome, remark = "skipped", str(reason)
    except Exception as error:
        outcome, remark = "failed", f"{type(error).__name__}: {' '.join(str(error).split())}"
    print(f"{outcome:8} {name}" + (f": {remark}" if remark else ""), flush=True)
    return outcome


def _version() -> str:
    return str(sys.modules["sparsemod"].__version__)


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return str(device)
    return f"{device} ({torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda})"


def _trial(device: torch.device) -> str:
    if importlib.util.find_spec("triton") is None:
        raise Skipped("Triton is not installed")
    from sparsemod._kernels.triton import trial

    for dtype in _native.DTYPES:
        trial.run(device, dtype)
    return f"Triton {sys.modules['triton'].__version__}"


def _wraps() -> str:
    note_pattern()
    # Without a module, a feature is one that this version does not use, or has not used yet.
    features = [each for each in patch.FEATURES if each.module and each.module.startswith("torch.")]
    if broken := [feature for feature in features if not feature.install()]:
        raise RuntimeError(
            "; ".join(f"{each.name} lacks {', '.join(each.missing or ())}" for each in broken)
        )
    return f"{sum(len(feature.targets()) for feature in features)} names of PyTorch, none missing"
