"""Convert the keyword arguments of a model's attention call to the options of the ops."""

from __future__ import annotations

from typing import Any, Mapping, Optional, Tuple

from torch import Tensor

ScoreOptions = Tuple[Optional[float], Optional[float], Optional[Tensor]]  # scale, softcap, sinks

# The tensors that a model holds as `[batch, heads, tokens, head_dim]`, for `run_batched_attention`.
STATE_NAMES = ("q", "k", "v", "k_new", "v_new")

# Arguments that would change the result, or that request more than the output.
_UNSUPPORTED_ARGUMENTS = (
    "dropout",
    "output_attentions",
    "position_bias",
    "head_mask",
    "indices",
    "block_indices",
)


def read_score_options(kwargs: Mapping[str, Any]) -> ScoreOptions:
    """Return the scale, softcap and sinks in `kwargs`, or raise for an unsupported option."""
    for name in _UNSUPPORTED_ARGUMENTS:
        if name in kwargs and (isinstance(kwargs[name], Tensor) or kwargs[name]):
            actual = "a tensor" if isinstance(kwargs[name], Tensor) else repr(kwargs[name])
            hint = ", or call model.eval()" if name == "dropout" else ""
            raise ValueError(
                f'{name} must be off with attn_implementation="pagedkv", got {actual}; '
                f'use "eager"{hint}'
            )
    sinks = kwargs.get("s_aux")
    return kwargs.get("scaling"), kwargs.get("softcap"), None if sinks is None else sinks.float()
