"""Keep an old vLLM's block tables consistent with its sequence lengths.

Some releases build a table that lacks blocks which a length needs. vLLM's kernels then read
other sequences' blocks. No op can recover the missing blocks, so the engine's methods are wrapped.
Each wrapper runs once in a step, not in each layer.
"""

from __future__ import annotations

import warnings
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor


def clamp_lengths(seq_lens: Tensor, capacity: int) -> Tensor:
    """Return `seq_lens` limited to `capacity`, the tokens in a row of the table, and warn."""
    warnings.warn(
        "vLLM passed a sequence length beyond its block table. pagedkv attends to the keys that "
        "the table holds, so that sequence's output is inexact.",
        RuntimeWarning,
        stacklevel=1,
    )
    return seq_lens.clamp(max=capacity)


def _use_graph_if_lookahead_fits(
    original: Callable, builder: Any, *args: Any, **kwargs: Any
) -> bool:
    """Run eagerly, with the whole table, a batch that would outgrow a CUDA graph's table.

    vLLM tests only the first step's decode lengths. Multi-step scheduling and draft models then
    add `num_lookahead_slots` tokens on the GPU, and turn prefills into decodes.
    """
    if not original(builder, *args, **kwargs):
        return False
    lookahead = builder.runner.scheduler_config.num_lookahead_slots
    if not lookahead:
        return True
    max_length = max(max(group.seq_lens) for group in builder.inter_data_list)
    return max_length + lookahead <= builder.runner.max_seq_len_to_capture


def _advance_within_table(
    original: Callable,
    metadata: Any,
    model_input: Any,
    sampled_token_ids: Tensor | None,
    block_size: int,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Clamp the lengths that vLLM advances beyond a table truncated to the sliding window."""
    original(metadata, model_input, sampled_token_ids, block_size, *args, **kwargs)
    capacity = metadata.block_tables.shape[1] * block_size
    if metadata.max_decode_seq_len > capacity:
        seq_lens = metadata.seq_lens_tensor
        # These slots were computed from memory beyond the table's row.
        metadata.slot_mapping.masked_fill_(seq_lens > capacity, -1)
        seq_lens.copy_(clamp_lengths(seq_lens, capacity))


def _prepare_all_prompt_tables(
    original: Callable, runner: Any, groups: Any, *args: Any, **kwargs: Any
) -> Any:
    """After one prefix cache hit, FlashAttention reads every prompt of the batch from the cache.

    vLLM fills the table only for the prompts with a hit.
    """
    model_input = original(runner, groups, *args, **kwargs)
    if runner.attn_backend.get_name() != "flash-attn":
        return model_input
    if not groups or not all(group.is_prompt for group in groups):
        return model_input
    hits = [bool(group.computed_block_nums) for group in groups]
    if any(hits) and not all(hits):
        rows = [group.block_tables[seq_id] for group in groups for seq_id in group.seq_data]
        tensors = [torch.tensor(row, dtype=torch.int32, device="cpu") for row in rows]
        table = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)
        model_input.attn_metadata.block_tables = table.to(runner.device)
    return model_input


def _align_window_to_blocks(original: Callable, runner: Any, block_size: int) -> None:
    """The block manager rounds the window up to whole blocks, but the runner's table down."""
    original(runner, block_size)
    if runner.sliding_window is not None:
        runner.sliding_window += -runner.sliding_window % block_size


class MethodWrapper(NamedTuple):
    first_release: tuple[int, int, int]
    last_release: tuple[int, int, int]
    module: str
    method: str  # "Class.method"
    function: Callable  # takes the original method, and then its arguments


_RUNNER = "vllm.worker.model_runner"
METHOD_WRAPPERS = (
    MethodWrapper(
        (0, 4, 2), (0, 4, 2), _RUNNER, "ModelRunner.set_block_size", _align_window_to_blocks
    ),
    MethodWrapper(
        (0, 4, 3),
        (0, 5, 0),
        _RUNNER,
        "ModelRunner._prepare_model_input",
        _prepare_all_prompt_tables,
    ),
    MethodWrapper(
        (0, 5, 1),
        (0, 5, 3),
        _RUNNER,
        "GPUModelRunnerBase._prepare_model_input_tensors",
        _prepare_all_prompt_tables,
    ),
    MethodWrapper(
        (0, 5, 3),
        (0, 6, 6),
        _RUNNER,
        "ModelInputForGPUBuilder._use_captured_graph",
        _use_graph_if_lookahead_fits,
    ),
    MethodWrapper(
        (0, 6, 4),
        (0, 6, 6),
        "vllm.attention.backends.flash_attn",
        "FlashAttentionMetadata.advance_step",
        _advance_within_table,
    ),
)
