"""Each example runs as a user would run it, and reaches what it claims."""

import gzip
import re
import runpy
import sys

import numpy as np
import pytest
import scipy.sparse
import torch

from tests.distributed.launch import ON_LOOPBACK
from tests.helpers import DATA, ROOT, matrix_market_file, needs_data, run_python

EXAMPLES = ROOT / "examples"


def numbers_after(label, output):
    return [float(found) for found in re.findall(rf"{label} *([-\d.e+]*\d)", output)]


def torchrun(ranks, *script):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    return run_python(*launcher, "--nproc-per-node", ranks, *script, **ON_LOOPBACK)


@pytest.mark.parametrize(
    "name", [None, "pattern_with_empty_rows", pytest.param("Erdos971", marks=needs_data)]
)
def test_quickstart(name, tmp_path):
    arguments = [matrix_market_file(name, tmp_path)] if name else []
    output = run_python(EXAMPLES / "quickstart.py", *arguments)
    placements = re.findall(r"W on (\S+), \d+ rows of x on (\S+)", output)
    assert len(set(placements)) > 1 and all(of_W == of_x for of_W, of_x in placements)
    losses = numbers_after("loss", output)
    assert losses[-1] < losses[0] / 4
    assert numbers_after("one device:", output)[0] < 1e-4


@pytest.mark.slow
def test_ddp_resumes_where_it_stopped(tmp_path):
    def run(name, steps):
        return torchrun(2, EXAMPLES / "ddp.py", "--checkpoint", tmp_path / name, "--steps", steps)

    output = run("parts.pt", 10) + run("parts.pt", 10)
    assert len(set(numbers_after("drew", output))) == 2
    assert len(set(numbers_after("trains", output))) == 1
    assert numbers_after("loss", output) == numbers_after("loss", run("whole.pt", 20))
    parts, whole = (torch.load(tmp_path / name)["model"] for name in ("parts.pt", "whole.pt"))
    torch.testing.assert_close(parts, whole)


@pytest.mark.rpc
@pytest.mark.slow
def test_parameter_server():
    output = run_python(EXAMPLES / "parameter_server.py")
    assert numbers_after("server's W:", output)[0] < 0.05


def test_gcn_trains_edges_when_asked():
    output = run_python(EXAMPLES / "gcn.py", "--seeds", 1, "--train-edges")
    assert numbers_after("seeds:", output)[0] > 85
    assert numbers_after("moved by up to", output)[0] > 0.1


def test_gcn_on_a_file_like_that_of_cora(tmp_path):
    labels = torch.arange(300) % 3
    links = (torch.rand(300, 300) < 0.002 + 0.05 * (labels[:, None] == labels)).triu(1)
    words = torch.rand(300, 60) < 0.05 + 0.1 * (labels[:, None] == torch.arange(60) % 3)
    x = scipy.sparse.csr_array(words.float().numpy())
    arrays = {f"x_{name}": getattr(x, name) for name in ("data", "indices", "indptr", "shape")}
    splits = zip(("train", "val", "test"), torch.arange(300).split([30, 70, 200]), strict=True)
    arrays |= {f"{name}_idx": nodes for name, nodes in splits}
    np.savez(tmp_path / "graph.npz", edges=(links | links.T).nonzero().T, labels=labels, **arrays)
    output = run_python(EXAMPLES / "gcn.py", tmp_path / "graph.npz", "--seeds", 1)
    assert numbers_after("seeds:", output)[0] > 85


@needs_data
@pytest.mark.slow
def test_gcn_on_cora():
    output = run_python(EXAMPLES / "gcn.py", DATA / "cora.npz")
    assert numbers_after("10 seeds:", output)[0] >= 80.5
    assert numbers_after("moved by up to", output) == [0]


def test_prune_finetune():
    output = run_python(EXAMPLES / "prune_finetune.py", "--epochs", 4)
    dense, sparse = (
        [float(number) for number in re.findall(r"[\d.]+", line)]
        for line in re.findall(r"^(?:masked dense|sparse) .*", output, re.MULTILINE)
    )
    assert sparse[:2] == pytest.approx(dense[:2], abs=0.5) and sparse[1] > 90
    assert sparse[2] < dense[2] / 5 and sparse[3] < dense[3] / 9
    assert numbers_after("dense model:", output) == [sparse[1]]


@pytest.mark.slow
def test_rigl(tmp_path):
    output = run_python(EXAMPLES / "rigl.py", "--steps", 300, cwd=tmp_path)
    assert "identical on both ranks: True" in output
    assert numbers_after("sparsity:", output)[0] > 90 and numbers_after("moved:", output)[0] > 10
    assert (tmp_path / "rigl.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_sharded_gcn_resumes_on_other_ranks_and_equals_one_process(tmp_path):
    def run(name, ranks, epochs):
        script = EXAMPLES / "sharded_gcn.py", "--checkpoint", tmp_path / name, "--train-edges"
        return torchrun(ranks, *script, "--epochs", epochs)

    parts, whole = run("parts", 3, 20) + run("parts", 2, 20), run("whole", 1, 40)
    assert "resuming after epoch 20 on 2" in parts
    assert numbers_after("loss", parts) == pytest.approx(numbers_after("loss", whole), abs=2e-3)
    assert numbers_after("accuracy:", parts)[1] == numbers_after("accuracy:", whole)[0] > 85


BANNER = "%%MatrixMarket matrix coordinate real general\n2 2 2\n"
READABLE = {
    "Fortran exponents": BANNER + "1 2 1.0D+02\n2 1 -5d1\n",
    "byte-order mark": "\ufeff" + BANNER + "1 2 100\n2 1 -50\n",
    "signs and spaces": (BANNER + " 1\t2  +100.\n\n2 1 -.5E2 % Last.").replace("\n", "\r\n"),
    "array": "%%MatrixMarket matrix array real general\n% Né\n2 2\n0\n-5D+01\n1D2\n0\n",
}
UNREADABLE = {
    "line 3 has '1,5'": BANNER + "1 2 1,5\n2 1 3\n",
    "line 4 has '1.2.3'": BANNER + "1 2 1\n2 1 1.2.3\n",
    "line 3 has '1.0-100'": BANNER + "1 2 1.0-100\n2 1 3\n",
    "line 3 needs 3 number": BANNER + "1 2 1 500\n2 1 3\n",
    "line 3 has '1.5'.*whole": BANNER.replace("real", "integer") + "1 2 1.5\n2 1 3\n",
    "starts with 'A title": "A title\n" + BANNER + "1 2 1\n2 1 3\n",
}


@pytest.fixture(scope="module")
def read_matrix():
    return runpy.run_path(EXAMPLES / "quickstart.py")["read_matrix"]


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
@pytest.mark.parametrize("text", READABLE.values(), ids=READABLE)
def test_quickstart_reads_other_spellings(text, suffix, pack, read_matrix, tmp_path):
    (path := tmp_path / f"ring.mtx{suffix}").write_bytes(pack(text.encode()))
    assert read_matrix(path).to_dense().tolist() == [[0, 1], [-0.5, 0]]


@pytest.mark.parametrize("cause", UNREADABLE)
def test_quickstart_names_what_it_cannot_read(cause, read_matrix, tmp_path):
    (path := tmp_path / "ring.mtx").write_text(UNREADABLE[cause])
    with pytest.raises(SystemExit, match=cause):
        read_matrix(path)


ON_ONE_RANK = """
import argparse, os, pathlib, runpy, sys

os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
example = runpy.run_path(sys.argv[0])
if "main" in example:
    example["main"]()
else:
    example["work"].__globals__["RANKS"] = 1
    example["work"](0, os.getcwd(), argparse.Namespace(steps=40, picture="rigl.png"))
names = [each.read_text() for each in pathlib.Path("/proc/self/task").glob("*/comm")]
print("threads of gloo:", sum("gloo" in name for name in names))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the names of threads from /proc")
@pytest.mark.parametrize("command", ["ddp.py --steps 1", "sharded_gcn.py --epochs 1", "rigl.py"])
def test_example_ends_the_threads_of_gloo(command, tmp_path):
    """One that outlives the group can abort Python's exit."""
    name, *options = command.split()
    environment = {"CUDA_VISIBLE_DEVICES": "", **ON_LOOPBACK}
    output = run_python("-c", ON_ONE_RANK, EXAMPLES / name, *options, cwd=tmp_path, **environment)
    assert numbers_after("threads of gloo:", output) == [0]
