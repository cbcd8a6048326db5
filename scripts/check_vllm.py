"""Run the tests of the vLLM integrations on real vLLM packages. No GPU is needed.

    python scripts/check_vllm.py [VERSION ...] [-- PYTEST_ARGUMENTS]

Without a version it tests the releases that match the running Python's torch. Each is installed
beside the toolchains, not into the environment, and without its torch or its GPU-only dependencies.
"""

from __future__ import annotations

import sys
from importlib import metadata
from pathlib import Path

from toolchains import TOOLCHAIN_DIRECTORY, run_command

ROOT = Path(__file__).resolve().parents[1]

# torch: the vLLM that pins it, and those of its dependencies that would install another torch
LEGACY_RELEASES = {
    "2.0.1": ("0.2.1.post1", ["xformers==0.0.22"]),
    "2.1.2": ("0.4.0.post1", ["xformers==0.0.23.post1"]),
    "2.3.0": ("0.4.3", ["xformers==0.0.26.post1", "vllm-flash-attn==2.5.8.post2"]),
}
CURRENT_RELEASES = ["0.26.0", "newest"]
CURRENT_EXTENSIONS = ["xgrammar", "apache-tvm-ffi", "compressed-tensors"]
LEGACY_DEPENDENCIES = """
    transformers==4.40.2 numpy<2 psutil sentencepiece py-cpuinfo prometheus-client nvidia-ml-py
    pydantic fastapi openai aiohttp
"""
CURRENT_DEPENDENCIES = """
    transformers numpy<2.4 aiohttp blake3 cachetools cbor2 cloudpickle einops fastapi ijson
    jsonschema llguidance loguru mistral-common msgspec nvidia-ml-py openai openai-harmony
    partial-json-parser pillow prometheus-client psutil py-cpuinfo pybase64 pydantic
    python-json-logger pyzmq requests sentencepiece setproctitle tiktoken uvloop
"""


def install_packages(name: str, *arguments: str) -> Path:
    """Install `arguments` once into a directory called `name`, and return that directory."""
    directory = TOOLCHAIN_DIRECTORY / f"vllm-{sys.implementation.cache_tag}" / name
    if not (directory / ".complete").exists():
        run_command(
            sys.executable, "-m", "pip", "install", "-qU", "--target", directory, *arguments
        )
        (directory / ".complete").touch()
    return directory


def check_version(version: str, pytest_arguments: list[str]) -> None:
    """Install vLLM `version` and run its integration tests with `pytest_arguments`."""
    legacy_extensions = dict(LEGACY_RELEASES.values())
    package = "vllm" if version == "newest" else f"vllm=={version}"
    directories = [
        install_packages(
            version, "--no-deps", package, *legacy_extensions.get(version, CURRENT_EXTENSIONS)
        )
    ]
    if version in legacy_extensions:
        directories.append(install_packages("old-needs", *LEGACY_DEPENDENCIES.split()))
        test_file = "tests/integrations/test_vllm_legacy_engine.py"
    else:
        directories.append(install_packages("current-needs", *CURRENT_DEPENDENCIES.split()))
        test_file = "tests/integrations/test_vllm_backend.py"
    env = {"PYTHONPATH": ":".join(map(str, directories)), "VLLM_HOST_IP": "127.0.0.1"}
    run_command(
        sys.executable, "-m", "pytest", "-q", test_file, *pytest_arguments, cwd=ROOT, env=env
    )


def main() -> None:
    arguments = sys.argv[1:]
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    torch_version = metadata.version("torch").partition("+")[0]
    versions = arguments[:separator_index]
    if not versions:
        versions = (
            [LEGACY_RELEASES[torch_version][0]]
            if torch_version in LEGACY_RELEASES
            else CURRENT_RELEASES
        )
    for version in versions:
        check_version(version, arguments[separator_index + 1 :])


if __name__ == "__main__":
    main()
