"""Prints docs/wraps.md from the declarations of the wraps and hooks. `make docs` runs this."""

from sparsemod._patches import patch

INTRODUCTION = """\
# What sparsemod changes in other libraries

<!-- Generated from the code by `make docs`. -->

Importing sparsemod replaces nothing. It defines its own operators, and lets `torch.load` call its
`rebuild`. So that `from_pretrained` finds its loader, it adds an entry to `sys.path_hooks`, which
notices when transformers is imported. All that is on this page goes in when a process makes its
first sparse tensor, or later, when the feature is imported or first meets one.

A wrap sees only the calls that concern sparse tensors; other calls go straight to the original. If
a version lacks a wrapped name, the feature refuses sparse tensors and still serves dense ones.

## Wrapped names

There are {count}.

| Feature | Name | Why |
|---|---|---|"""


def reason(function):
    return " ".join(function.__doc__.split())


def main():
    print(INTRODUCTION.format(count=sum(len(feature.wraps) for feature in patch.FEATURES)))
    for feature in sorted(patch.FEATURES, key=lambda feature: feature.name.lower()):
        for wrap in feature.wraps:
            print(
                f"| {feature.name} | `{wrap.target.partition(':')[2]}` | {reason(wrap.wrapper)} |"
            )
    print("\n## Public hooks\n")
    for hook in patch.HOOKS:
        print(f"- {reason(hook)}")


if __name__ == "__main__":
    main()
