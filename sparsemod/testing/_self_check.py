"""``python -m sparsemod check``: what is installed, and a line for each check."""

from __future__ import annotations

import collections
import functools
import platform
import sys
from collections.abc import Callable

import torch

from sparsemod import _native
from sparsemod._patches import patch
from sparsemod._pattern.first_use import note_pattern
from sparsemod.testing import _checks, _rank_checks
from sparsemod.testing._checks import Skipped


def run() -> bool:
    """Print the report, and return whether nothing failed."""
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
    print(f"CPU backend: {_native.build}, {torch.get_num_threads()} threads")
    print(f"Accelerators: {', '.join(map(_describe, accelerators)) or 'none'}")

    checks: dict[str, Callable[[], str | None]] = {"wraps": _wraps}
    for device in (cpu, *accelerators):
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


def _wraps() -> str:
    note_pattern()
    # Without a module, a feature is one that this version does not use, or has not used yet.
    features = [each for each in patch.FEATURES if each.module and each.module.startswith("torch.")]
    if broken := [feature for feature in features if not feature.install()]:
        raise RuntimeError(
            "; ".join(f"{each.name} lacks {', '.join(each.missing or ())}" for each in broken)
        )
    return f"{sum(len(feature.targets()) for feature in features)} names of PyTorch, none missing"
