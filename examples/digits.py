"""scikit-learn's 8 x 8 digits and a network for them, shared by the two pruning examples."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn


def load():
    """Training images and labels, then test images and labels."""
    images, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    parts = train_test_split(images.float() / 16, labels, random_state=0, stratify=labels)
    return (parts[0], parts[2]), (parts[1], parts[3])


def network(width):
    return nn.Sequential(
        nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    )


@torch.no_grad()
def accuracy(model, images, labels):
    return (model(images).argmax(dim=1) == labels).float().mean().item()
