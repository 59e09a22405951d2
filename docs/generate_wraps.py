"""Prints docs/wraps.md from the declarations of the wraps and hooks. `make docs` runs this."""

from sparsemod._patches import patch

INTRODUCTION = """\
# What sparsemod changes in other libraries

<!-- Generated from the code by `make docs`. -->

Importing sparsemod replaces nothing in PyTorch. It defines its operators, lets `torch.load` call
its `rebuild`, and registers a module hook that notes each DDP wrapper. Through `wrapt`, it waits
for transformers, PyG, PEFT and Accelerate, and wraps the last three at once. All else goes in
when a process makes its first sparse tensor, or later, when the feature is imported.

A wrap passes dense calls straight to the original, one frame deeper. If a version lacks a name
below, the feature refuses sparse tensors and still serves dense ones.

## Wrapped names

There are {count}. Two families come on top, both in PyG: the methods through which a graph enters
each class of layer, and the utilities that take an `edge_index`. Where torch-sparse is absent,
PyG's placeholders for its functions are filled in.

| Name | Why |
|---|---|"""

OVERRIDES = """
## Methods of single objects

An object that has to deal with a sparse tensor gets a subclass with these methods. Other objects
of its class stay as they are.
"""


def reason(function):
    return " ".join(function.__doc__.split())


def name_in(target):
    return target.partition(":")[2]


def main():
    print(INTRODUCTION.format(count=sum(len(feature.wraps) for feature in patch.FEATURES)))
    features = sorted(patch.FEATURES, key=lambda feature: feature.name.lower())
    for feature in filter(lambda feature: feature.wraps, features):
        print(f"| **{feature.name}** | |")
        for wrap in feature.wraps:
            print(f"| `{name_in(wrap.target)}` | {reason(wrap.wrapper)} |")
    print(OVERRIDES)
    for feature in filter(lambda feature: feature.overrides, features):
        print(f"- {feature.name}: {', '.join(f'`{name_in(each)}`' for each in feature.overrides)}")
    print("\n## Public hooks\n")
    for hook in patch.HOOKS:
        print(f"- {reason(hook)}")


if __name__ == "__main__":
    main()
