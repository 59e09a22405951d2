"""Train a SparseParameter under stock nn.DataParallel, and compare with one device.

Uses the GPUs if there are two or more, and otherwise four simulated devices.
"""

import argparse
import bz2
import copy
import gzip
import io
import os
import re
import sys
import zlib
from pathlib import Path

import scipy.io
import torch
from torch import nn

import sparsemod.testing
from sparsemod import SparseParameter

WHOLE = r"[+-]?[0-9]+"
REAL = r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)([ed][+-]?[0-9]+)?|inf(inity)?|nan)"
# What a Matrix Market file has for each entry, after its position.
FIELDS = {"pattern": [], "integer": [WHOLE], "unsigned-integer": [WHOLE], "complex": [REAL, REAL]}


class Model(nn.Module):
    def __init__(self, matrix):
        super().__init__()
        self.W = SparseParameter(matrix)
        self.placements = set()  # Replicas share this set.

    def forward(self, x):
        self.placements.add((str(self.W.device), str(x.device), len(x)))
        return x @ self.W.T


def find_devices():
    count = torch.cuda.device_count()
    if count > 1:
        return [torch.device("cuda", index) for index in range(count)], "GPUs"
    if count == 1:  # A process has one kind of accelerator, so start again without this one.
        hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        os.execve(sys.executable, [sys.executable, *sys.argv], hidden)
    return sparsemod.testing.simulate_devices(), "simulated devices (not GPUs)"


def checked_lines(file):
    """The lines of a Matrix Market file for SciPy, which reads "1,5" and "1.0D+02" as 1."""
    banner = " ".join(next(file, "").split())
    if not banner.startswith(("%%MatrixMarket", "%MatrixMarket")):
        raise ValueError(
            "it must be text in ASCII or UTF-8 that starts with %%MatrixMarket, but it starts "
            f"with {banner[:20]!r}."
        )
    yield banner + "\n"
    layout, field = [*banner.lower().split(), "", "", "", ""][2:4]
    forms, position = ([WHOLE] * 2, []) if layout == "array" else ([WHOLE] * 3, [WHOLE] * 2)
    for number, line in enumerate(file, 2):
        if not (words := line.partition("%")[0].lower().split()):
            continue
        if len(words) != len(forms):
            raise ValueError(
                f"line {number} needs {len(forms)} number(s) with spaces between them, but is "
                f"{line.strip()!r}."
            )
        for word, form in zip(words, forms, strict=True):
            if not re.fullmatch(form, word):
                kind = "whole number" if form == WHOLE else "number like -1234.5 or 1.5e3"
                raise ValueError(
                    f"line {number} has {word!r} in place of a {kind}. Write it so, without "
                    "commas or other separators."
                )
        yield " ".join(word.lstrip("+") for word in words).replace("d", "e") + "\n"
        forms = position + FIELDS.get(field, [REAL])


def read_matrix_market(path):
    opener = {".gz": gzip.open, ".bz2": bz2.open}.get(Path(path).suffix, open)
    with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        return scipy.io.mmread(io.StringIO("".join(checked_lines(file))))


def read_matrix(path):
    """The matrix to learn, in single precision and with a largest magnitude of 1."""
    source = torch.randn(300, 200) * (torch.rand(300, 200) < 0.05)
    if path is not None:
        try:
            source = read_matrix_market(path)
        except (OSError, ValueError, OverflowError, EOFError, zlib.error) as error:
            sys.exit(f"Cannot read {path} as a Matrix Market file: {error}")
    matrix = sparsemod.Sparse(source)
    values = matrix.values()
    if not values.any() or not values.isfinite().all():
        sys.exit(f"{path} needs finite entries, and at least one that is not zero.")
    return (matrix / values.abs().max()).to(torch.cfloat if matrix.is_complex() else torch.float)


def train(model, x, y):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    losses = []
    for _ in range(31):
        optimizer.zero_grad()
        loss = (model(x) - y).abs().square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("matrix", nargs="?", help="a Matrix Market file (default: a random matrix)")
    path = parser.parse_args().matrix
    torch.manual_seed(0)
    target = read_matrix(path)
    devices, kind = find_devices()
    x = torch.randn(64, target.shape[1], dtype=target.dtype)
    x, y = x.to(devices[0]), (x @ target.T).to(devices[0])

    model = Model(target.with_values(torch.randn_like(target.values()) / 2)).to(devices[0])
    alone = copy.deepcopy(model)
    print(f"{model.W}\nTraining under nn.DataParallel on {len(devices)} {kind}")
    losses = train(nn.DataParallel(model), x, y)
    for replica, (of_W, of_x, rows) in enumerate(sorted(model.placements)):
        print(f"  replica {replica}: W on {of_W}, {rows} rows of x on {of_x}")
    for step in range(0, len(losses), 10):
        print(f"  step {step:2}: loss {losses[step]:.4f}")
    train(alone, x, y)
    difference = (model.W - alone.W).abs().max().item()
    print(f"Largest difference in W from training on one device: {difference:.1e}")


if __name__ == "__main__":
    main()
