"""Prune a network to 90%, convert it, and fine-tune it beside the masked dense model."""

import argparse
import copy
import io
import statistics
import time

import digits
import torch
from torch import nn
from torch.nn.utils import prune

import sparsemod


def fit(model, images, labels, epochs):
    """Train, and return the optimizer and the median time of a step."""
    torch.manual_seed(0)
    optimizer, times = torch.optim.Adam(model.parameters(), lr=1e-3), []
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(128):
            start = time.perf_counter()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
            times.append(time.perf_counter() - start)
    return optimizer, statistics.median(times)


def pruned(model):
    model = copy.deepcopy(model)
    weights = [(layer, "weight") for layer in model if isinstance(layer, nn.Linear)]
    prune.global_unstructured(weights, prune.L1Unstructured, amount=0.9)
    return model


def megabytes(state):
    torch.save(state, file := io.BytesIO())
    return file.tell() / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15, help="before pruning, and again after")
    epochs = max(1, parser.parse_args().epochs)
    train, test = digits.load()
    torch.manual_seed(0)
    dense = digits.network(1024)
    fit(dense, *train, epochs)
    print(f"Test accuracy before pruning: {digits.accuracy(dense, *test):.1%}\n")

    models = {"masked dense": pruned(dense), "sparse": sparsemod.sparsify(pruned(dense))}
    print(f"{'':12}{'pruned':>9}{'fine-tuned':>12}{'checkpoint':>12}{'optimizer':>12}{'step':>10}")
    for name, model in models.items():
        before = digits.accuracy(model, *test)
        optimizer, seconds = fit(model, *train, epochs)
        memory = sum(t.nbytes for state in optimizer.state.values() for t in state.values())
        print(
            f"{name:12}{before:9.1%}{digits.accuracy(model, *test):12.1%}"
            f"{megabytes(model.state_dict()):9.2f} MB{memory / 1e6:9.2f} MB{1e3 * seconds:7.2f} ms"
        )

    dense.load_state_dict(sparsemod.dense_state_dict(models["sparse"]))
    print(f"\nLoaded back into the dense model: {digits.accuracy(dense, *test):.1%}")


if __name__ == "__main__":
    main()
