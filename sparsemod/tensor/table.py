"""The handlers of `Sparse`, keyed by the function that each stands in for. `ops` fills them in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sparsemod.errors import unsupported

Handler = Callable[..., Any]

#: For the functions that consult ``__torch_function__``.
HANDLERS: dict[Any, Handler] = {}

#: For the few operators that may get a `Sparse` itself. The tripwire refuses all others.
BYPASS_HANDLERS: dict[Any, Handler] = {}

#: The key in `HANDLERS` of the one that serves ``out=`` for all the others.
WITH_OUT = "out="

#: The key of the one that gets every call first, while an optimizer steps.
IN_STEP = "Optimizer.step"
#: For each thread that is in such a step: its steps, the innermost last. Nearly always empty.
STEPS: dict[int, list[Any]] = {}
#: Empty until a tensor has held something between its entries, which may outlast the step.
ANY_ABSENT: list[bool] = []

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def call_handler(func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
    handler = HANDLERS.get(func)
    if handler is None:
        raise unsupported(func)
    if not kwargs:
        return handler(*args)
    kwargs = normalized(kwargs)
    out = kwargs.pop("out", None)
    if out is None:
        return handler(*args, **kwargs)
    return HANDLERS[WITH_OUT](func, args, kwargs, out)


def normalized(kwargs: dict[str, Any]) -> dict[str, Any]:
    """With PyTorch's names for the keywords that it also takes under NumPy's."""
    return {_NUMPY_KEYWORDS.get(name, name): value for name, value in kwargs.items()}
