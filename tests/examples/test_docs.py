"""The Python blocks of each page run, in order. Fragments that cannot run are fenced as `py`."""

import re
from pathlib import Path

import pytest

import pagedkv

ROOT = Path(__file__).parents[2]
OPTIONAL_PACKAGES = ("transformers", "vllm", "ray")


def read_python_blocks(page):
    """Return the blocks, padded with newlines so that tracebacks give the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


PAGES = [
    page for page in [*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")] if read_python_blocks(page)
]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_page_runs(page):
    namespace = {"__name__": "__main__"}
    for block in read_python_blocks(page):
        try:
            exec(compile(block, str(page), "exec"), namespace)
        except ModuleNotFoundError as error:
            if error.name not in OPTIONAL_PACKAGES:
                raise
            pytest.skip(f"needs {error.name}")
        except OSError as error:
            if "from_pretrained" not in block:
                raise
            pytest.skip(f"needs a model: {error}")
    pagedkv.check_errors()
