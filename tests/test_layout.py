"""A package imports only from those above it, and no two modules import each other."""

import ast
import gc
import graphlib
import re
import sys
from pathlib import Path

import pytest
import torch

from sparsemod import SparseParameter, _native, prune_
from sparsemod._tensor.fields import DEFAULTS
from tests.helpers import ROOT, Layer, ring, train

LAYERS = """
    _errors _precision _native _pattern _kernels _torch_sparse _tensor _ops _state serialization
    _patches distributed _pruning _extensions _plot testing __main__
""".split()
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "sparsemod").rglob("*.py")
}


def imported_by(path):
    """The modules of ours that a file imports, also inside functions and for type checking."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in FILES else node.module for name in names}
    return found & FILES.keys()


IMPORTS = {name: imported_by(path) for name, path in FILES.items() if name != "sparsemod"}


def layer(module):
    return LAYERS.index(module.split(".")[1])


def test_imports_point_up():
    pairs = [(name, other) for name, others in IMPORTS.items() for other in others]
    assert len(pairs) > 100
    assert not [(name, other) for name, other in pairs if layer(other) > layer(name)]


def test_no_cycle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == IMPORTS.keys()


def test_only_what_the_manual_shows_is_public():
    public = {name for name in FILES if "._" not in name}
    assert public == {
        f"sparsemod{end}" for end in ("", ".distributed", ".serialization", ".testing")
    }


def test_no_two_files_have_one_name():
    names = [path.name for path in FILES.values() if path.name != "__init__.py"]
    assert len(names) == len(set(names))


def test_every_note_that_is_pointed_to_stands_once():
    text = "\n".join(path.read_text() for path in FILES.values())
    headings = re.findall(r"^Note \[(.*)\]$", text, re.MULTILINE)
    assert sorted(headings) == sorted(set(re.findall(r"Note \[(.*?)\]", text)))


def test_every_field_of_a_sparse_tensor_is_declared():
    model = Layer(SparseParameter(ring()))
    train(model, optimizer := torch.optim.Adagrad(model.parameters()))
    prune_(model, 0.9, optimizer=optimizer).state_dict()
    tensors = model.W, model.W.grad, model.W.t(), optimizer.state[model.W]["sum"]
    assert {name for each in tensors for name in vars(each)} <= {*DEFAULTS, "_pattern", "_is_param"}


@pytest.mark.skipif(_native.library is None, reason="needs the native kernels")
def test_product_crosses_five_files():
    W, x, files = SparseParameter(ring()), ring(), set()
    W @ x
    gc.collect()  # While an earlier test's optimizer lives, each call looks for its state.
    sys.setprofile(lambda frame, event, argument: files.add(Path(frame.f_code.co_filename)))
    try:
        W @ x
    finally:
        sys.setprofile(None)
    assert 1 <= len(files & set(FILES.values())) <= 5
