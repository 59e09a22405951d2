"""Prints docs/reference.md from the docstrings of the public names. `make docs` runs this."""

import inspect
import re
import textwrap

import sparsemod
from sparsemod import Sparse, distributed, testing

INTRODUCTION = """\
# Reference

<!-- Generated from the docstrings by `make docs`. -->

Only these names, `sparsemod.__version__` and `sparsemod.serialization.rebuild` are public.
[Operations](operations.md) lists PyTorch's functions."""

# PyTorch documents these.
OVERRIDES = ("as_subclass", "grad", "set_")


def signature(member):
    if not callable(member) or (isinstance(member, type) and issubclass(member, Exception)):
        return ""
    parameters = inspect.signature(
        member.__new__ if isinstance(member, type) else member
    ).parameters
    bare = [
        p.replace(annotation=p.empty) for n, p in parameters.items() if n not in ("self", "cls")
    ]
    return str(inspect.Signature(bare))


def one_line(text):
    return " ".join(text.replace("``", "`").split())


def print_wrapped(text, indent=""):
    print(textwrap.fill(indent + text, 100, subsequent_indent=indent + "  " * text.startswith("-")))


def entries(title, owner, names, is_brief=True):
    """A brief entry leaves what lies between summary and arguments to the page of its job."""
    print(f"\n## {title}\n")
    for name in sorted(names, key=str.lower):
        member = getattr(owner, name)
        text, _, arguments = inspect.getdoc(member).partition("\nArgs:\n")
        summary = text.partition("\n\n")[0] if is_brief else text
        print(f"- **`{name}{signature(member)}`**")
        print_wrapped(one_line(summary), "  ")
        for argument in re.split(r"^    (?=\w+:)", arguments, flags=re.MULTILINE)[1:]:
            print_wrapped(re.sub(r"^(\w+):", r"- `\1`:", one_line(argument)), "  ")


def methods():
    """The public members that this package gives `Sparse`, each with the module that defines it."""
    owners = [owner for owner in Sparse.__mro__ if owner.__module__.startswith("sparsemod")]
    names = {name for owner in owners for name in vars(owner) if not name.startswith("_")}
    members = {name: getattr(Sparse, name) for name in sorted(names - {*OVERRIDES})}
    return {name: getattr(member, "fget", member).__module__ for name, member in members.items()}


def exported(base):
    members = {name: getattr(sparsemod, name) for name in sparsemod.__all__}
    return {
        n for n, member in members.items() if inspect.isclass(member) and issubclass(member, base)
    }


def main():
    tensors, errors, modules = exported(Sparse), exported(Exception), methods()
    from_torch_sparse = [name for name, module in modules.items() if "torch_sparse" in module]
    print(INTRODUCTION)
    entries("Tensors", sparsemod, tensors)
    entries("Methods of Sparse", Sparse, modules.keys() - from_torch_sparse, is_brief=False)
    print("\n## Methods from torch_sparse\n")
    print("They work as in torch_sparse, with [some differences](migration.md#what-differs).\n")
    print_wrapped(", ".join(f"`{name}`" for name in from_torch_sparse))
    entries("Models", sparsemod, {*sparsemod.__all__} - tensors - errors)
    entries("Errors and warnings", sparsemod, errors)
    entries("sparsemod.distributed", distributed, distributed.__all__, is_brief=False)
    entries("sparsemod.testing", testing, testing.__all__, is_brief=False)


if __name__ == "__main__":
    main()
