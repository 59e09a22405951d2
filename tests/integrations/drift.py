"""Uses a feature after a PyTorch that we have not seen has changed one of its wrapped names.

Run as a program. Each change is tried in a forked child, which has made no pattern yet. It prints
a line of JSON for each: how the feature then served a dense matrix, and how a sparse one.
"""

import contextlib
import importlib
import inspect
import json
import os
import re
import sys
import warnings

import torch
import torch._dynamo
from torch.testing import assert_close

from sparsemod import Sparse
from sparsemod._patches import patch
from tests.helpers import densify, ring
from tests.integrations import library_uses, uses

USES = uses.USES | library_uses.USES


@contextlib.contextmanager
def removed(owner, name):
    """As after a renaming: PyTorch's own code goes on working, and we do not find the name."""
    declared, is_own = inspect.getattr_static(owner, name), name in vars(owner)
    setattr(owner, name, None)
    yield
    setattr(owner, name, declared) if is_own else delattr(owner, name)


@contextlib.contextmanager
def widened(owner, name):
    """The function needs a new keyword, and PyTorch's callers pass it."""

    def replace(make):
        declared = inspect.getattr_static(owner, name)
        if isinstance(declared, classmethod) or "classmethod" in type(declared).__name__:
            setattr(owner, name, classmethod(make(getattr(declared, "__func__", declared))))
        else:
            changed = make(getattr(owner, name))
            if inspect.ismodule(owner) and not name.startswith("_"):  # For its importers too.
                patch._rebind({id(declared): changed})
            changed.__module__, changed.__qualname__ = owner.__name__, name  # For pickle.
            setattr(
                owner,
                name,
                staticmethod(changed) if isinstance(declared, staticmethod) else changed,
            )

    replace(lambda function: lambda *args, novelty, **kwargs: function(*args, **kwargs))
    yield
    replace(lambda function: lambda *args, **kwargs: function(*args, novelty=1, **kwargs))


def outcomes(use, sparse):
    """How each step that `use` yields ends, or else how its preparation does."""

    def judge(error):
        # The interpreter of TorchScript drops the message, and some wraps pass a keyword on.
        is_refusal = re.search("sparse|Sparse|TorchScript interpreter|keyword.*novelty", str(error))
        return "refused" if is_refusal else f"{type(error).__name__}: {error}"

    try:
        for step, expected in use(sparse):
            try:
                assert_close(densify(step()), expected)
                yield "right"
            except (RuntimeError, TypeError) as error:
                yield judge(error)
    except (RuntimeError, TypeError) as error:
        yield judge(error)
    except Exception as error:
        yield repr(error)


def attempt(feature, target, change):
    torch.set_num_threads(1)
    with change(*patch.locate(target)):
        Sparse(ring())
        feature.install()
    dense, sparse = (sorted({*outcomes(USES[feature.name], sparse)}) for sparse in (False, True))
    print(json.dumps([target, change.__name__, dense, sparse]), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for feature in patch.FEATURES:
        if feature.name in sys.argv[2:]:
            if feature.name == "DataParallel":
                importlib.import_module("sparsemod.testing").simulate_devices()
            for target in feature.targets():
                patch.locate(target)  # Imports it once for all children.
                for change in (removed, widened):
                    if not os.fork():
                        try:
                            attempt(feature, target, change)
                        finally:
                            os._exit(0)
                    os.wait()
