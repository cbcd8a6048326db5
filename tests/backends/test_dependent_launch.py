"""Programmatic dependent launch: from sm90, attention starts before the previous kernel ends."""

import pytest
import torch

import pagedkv
from tests.support.batch import Batch
from tests.support.cases import MLA_FIELDS, Case, on_kernels

pytestmark = on_kernels


@pytest.mark.sanitizer
@pytest.mark.parametrize("stale_metadata", ["zeros", "random", "reversed", "other blocks"])
@pytest.mark.parametrize(
    "case",
    [
        Case([900, 40, 300]),
        Case([50 + 13 * i for i in range(70)]),
        Case([900, 400, 300, 700], [1, 200, 3, 60]),
        Case([900, 40, 3000], **MLA_FIELDS),
    ],
    ids=["low-latency decode", "decode", "mixed", "mla"],
)
def test_metadata_that_the_previous_kernel_is_still_writing(ops, case, stale_metadata):
    """The speculative schedule reads `stale_metadata`, which a slow swap then overwrites."""
    batch = Batch(ops, case)
    names = [
        name for name in ("seq_lens", "cu_seqlens_q", "block_table") if name in batch.arguments
    ]
    metadata = [batch.arguments[name] for name in names]
    sizes = [tensor.numel() for tensor in metadata]
    flat_metadata = torch.cat([tensor.flatten() for tensor in metadata])
    host_buffer = torch.zeros(1, 1 << 22, dtype=torch.int32).pin_memory()
    host_buffer[0, -len(flat_metadata) :] = flat_metadata
    device_buffer = host_buffer.to(ops.device)
    tail = device_buffer[0, -len(flat_metadata) :]
    views = {
        name: chunk.view_as(tensor)
        for name, chunk, tensor in zip(names, tail.split(sizes), metadata)
    }
    pairs = ops.tensor([[0, 0]])
    arguments = {**batch.arguments, **views}
    out = ops.paged_attention(**arguments)

    if stale_metadata == "zeros":
        tail.zero_()
    elif stale_metadata == "random":
        tail.random_(-(2**31), 2**31 - 1)
    elif stale_metadata == "reversed":
        views["seq_lens"].copy_(views["seq_lens"].flip(0))
    else:
        views["block_table"].zero_()
    out.fill_(torch.nan)
    pagedkv.swap_blocks(host_buffer, device_buffer, pairs)
    ops.paged_attention(**arguments, out=out)
    batch.assert_close_to_reference(out)
    pagedkv.check_errors()
