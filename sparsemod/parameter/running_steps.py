"""Weights that become sparse in the closure of a step, which under Lightning is most callbacks.

No hook saw such a step begin, since the model was dense, and none runs after the closure. So the
rest of the step goes by Note [Inside an optimizer's step], whatever the optimizer.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator

from torch.optim import Optimizer

from sparsemod.parameter import optimizer_state
from sparsemod.tensor import steps

#: Our key among the step hooks of an optimizer that had sparse parameters when its step began.
HOOK = -1  # PyTorch counts up from zero.
_STEP = Optimizer.profile_hook_step(print).__code__


@contextlib.contextmanager
def converting() -> Iterator[None]:
    """Around whatever makes dense parameters sparse."""
    with steps.outside():
        yield
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code is _STEP]
    for frame in frames[:1]:
        optimizer = frame.f_locals["self"]
        parameters = optimizer_state.sparse_parameters(optimizer)
        if parameters and HOOK not in optimizer._optimizer_step_pre_hooks:
            with steps.outside():
                optimizer_state.check_and_claim(optimizer, parameters)
            if steps.current() is None:
                steps.enter(optimizer, frame)
