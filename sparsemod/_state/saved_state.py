"""An optimizer's state for one sparse parameter, as a state dict holds it: in plain tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from sparsemod._errors import PatternMismatchError
from sparsemod._pattern import Pattern
from sparsemod._state.steps import absent_of, keep_absent
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import describe, own

#: The bytes of the pattern's digest. Loading casts them to the parameter's dtype, which holds them.
DIGEST = "pattern_digest"
#: Says that only the state with an `_ABSENT` beside it is one number per entry. Without it, all
#: state in the shape of the values is.
_MARKED = "entries_are_marked"
_ABSENT = "_when_absent"
#: The values in the state dicts that are alive. Their size depends on a pattern.
PACKED = WeakTensorKeyDictionary()
#: State that came as bare values. The model's checkpoint may yet bring their pattern.
_UNPACKED = WeakTensorKeyDictionary()


def is_mark(key: object) -> bool:
    """Whether `pack` added this key, which earlier releases did not write."""
    return isinstance(key, str) and key.endswith((DIGEST, _MARKED, _ABSENT))


def is_of(state: dict[str, Any], pattern: Pattern) -> bool:
    return bool(state[DIGEST].tolist() == list(pattern.digest()))


def pack(state: dict[Any, Any], digest: bytes | None, has_matrices: bool) -> dict[Any, Any]:
    """A copy of `state`, which shares its memory."""
    packed = dict(state)
    for key, value in state.items():
        if isinstance(key, str) and isinstance(value, Sparse):
            if digest is None or digest == value._pattern.digest():
                packed[key] = values = value.values().detach()
                PACKED[values] = True
                packed |= {key + _ABSENT: absent_of(value)} if has_matrices else {}
    if digest is not None and DIGEST not in state:
        packed[DIGEST] = torch.tensor(list(digest), dtype=torch.float32, device="cpu")
        packed |= {_MARKED: torch.ones((), device="cpu")} if has_matrices else {}
    return packed


def unpack(state: dict[Any, Any], pattern: Pattern) -> bool:
    """Undo that in place, but for the marks. Returns whether state was made for the values."""
    has_vectors = False

    def restored(saved: Tensor, absent: Tensor | None = None) -> Tensor:
        nonlocal has_vectors
        saved = saved.values() if saved in _UNPACKED else saved
        if isinstance(saved, Sparse) or saved.shape != pattern.values_shape:
            return saved
        keep_absent(matrix := own(saved.detach(), pattern.to(saved.device)), absent)
        if absent is None:
            has_vectors = _UNPACKED[matrix] = True
        return matrix

    for key, value in state.items():
        if (absent := state.get(f"{key}{_ABSENT}")) is not None:
            state[key] = restored(value, absent.to(value.device, value.dtype))
        elif not (_MARKED in state or is_mark(key)):
            state[key] = tree_map_only(Tensor, restored, value)
    return has_vectors


def drop_marks(state: dict[Any, Any]) -> None:
    for key in [*filter(is_mark, state)]:
        del state[key]


def migrate(optimizer: Optimizer, state: dict[str, Any], W: Sparse) -> None:
    """Factor the variance that Adafactor kept for each entry. The factors are its means."""
    if not isinstance(optimizer, torch.optim.Adafactor) or W.dim() < 2:
        return
    if isinstance(variance := state.get("variance"), Sparse):
        state["row_var"] = variance.mean(-1, keepdim=True).to_dense()
        state["col_var"] = variance.mean(-2, keepdim=True).to_dense()
        del state["variance"]
    rows, columns = (*W.shape[:-1], 1), (*W.shape[:-2], 1, W.shape[-1])
    if [getattr(state.get(key), "shape", None) for key in ("row_var", "col_var")] != [
        rows,
        columns,
    ]:
        raise PatternMismatchError(
            f"The state that Adafactor loaded does not fit {describe(W)}: it is from another "
            "sparsity pattern, or was factored over the stored values. Make a new optimizer."
        )
