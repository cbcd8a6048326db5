"""Options that several commands share."""

from __future__ import annotations

import argparse

import torch


def parse_positive_int(text: str) -> int:
    """Parse `text` as a positive integer, for an argparse `type`."""
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def add_device_option(parser: argparse.ArgumentParser) -> None:
    """Add the --device option to `parser`."""
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def select_device(name: str | None) -> torch.device:
    """Return the device for `name`, the value of --device, and make it the current device."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    valid_names = ["cpu"]
    if gpu_count:
        valid_names += ["cuda", *(f"cuda:{index}" for index in range(gpu_count))]
    if name is None:
        name = "cuda" if gpu_count else "cpu"
    if name not in valid_names:
        raise ValueError(f"--device must be one of {', '.join(valid_names)} here, got {name!r}")
    device = torch.device(name)
    if device.index is not None:
        torch.cuda.set_device(device)
    return device
