"""The code in the README and the docs runs, and their links lead somewhere."""

import importlib.util
import re
import shlex
import subprocess

import pytest
import torch

from tests.distributed.launch import ON_LOOPBACK
from tests.helpers import ROOT, run_python

PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return [
        pytest.param(
            page, id=page.name, marks=[pytest.mark.torch_sparse] * (page.stem == "migration")
        )
        for page in PAGES
        if blocks(page, language)
    ]


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_blocks_run(page, tmp_path):
    """A page is one program, whose own assertions check it."""
    program = "\n".join([*blocks(page, "python"), "print('finished')"])
    for package in ("onnxruntime", "torch_geometric", "torchsparsegradutils", "transformers"):
        if package in program and not importlib.util.find_spec(package):
            pytest.skip(f"it needs {package}")
    output = run_python("-c", program, cwd=tmp_path, CUDA_VISIBLE_DEVICES="", **ON_LOOPBACK)
    assert output.endswith("finished\n")


@pytest.mark.parametrize("page", pages_with("sh"))
def test_shell_blocks_name_real_targets(page):
    """Running them would run this suite again. Other tests install, and run the demo."""
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "make":
            subprocess.run(["make", "-n", *arguments], cwd=ROOT, check=True, capture_output=True)
        else:
            assert " ".join([program, *arguments]) in ("pip install .", "python -m sparsemod check")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_blocks_are_of_a_tested_kind_and_links_resolve(page):
    text = page.read_text()
    assert text.count("```") == 2 * len(blocks(page, "(?:python|sh)"))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="names differ by version")
@pytest.mark.parametrize("name", ["operations", "reference", "wraps"])
def test_generated_page_is_current(name):
    generated = run_python(ROOT / "docs" / f"generate_{name}.py")
    assert generated == (ROOT / "docs" / f"{name}.md").read_text(), "Run `make docs`."
