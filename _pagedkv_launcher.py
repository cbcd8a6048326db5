"""The entry point of the `pagedkv` command.

It is outside the package so that `pagedkv doctor` starts even if importing torch fails.
"""

import importlib.util
import sys


def skip_package_import() -> None:
    """Make pagedkv's modules importable without running its __init__, which imports torch."""
    spec = importlib.util.find_spec("pagedkv")
    if spec is None:
        raise ModuleNotFoundError("No module named 'pagedkv'", name="pagedkv")
    sys.modules.setdefault("pagedkv", importlib.util.module_from_spec(spec))


def main() -> int:
    """Run the command in `sys.argv`, and return its exit status."""
    if sys.argv[1:2] not in (["demo"], ["bench"]):
        skip_package_import()
    from pagedkv import cli

    return cli.main()
