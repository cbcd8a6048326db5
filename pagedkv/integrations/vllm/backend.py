"""The classes of vLLM's attention backend interface. vLLM imports them once it is selected."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)

import pagedkv
from pagedkv.core.errors import postpone_reports
from pagedkv.integrations.common.vllm_versions import KV_FORMATS, get_kv_format

ATTENTION_TYPES = (AttentionType.DECODER, AttentionType.ENCODER_ONLY)


class PagedKVBackend(AttentionBackend):
    supported_dtypes = [torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes = list(KV_FORMATS)
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks the name up in its enum of backends

    @staticmethod
    def get_impl_cls() -> type[PagedKVImpl]:
        return PagedKVImpl

    @staticmethod
    def get_builder_cls() -> type[PagedKVMetadataBuilder]:
        return PagedKVMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        # Any size works, but vLLM gives sliding-window layers the smallest one named here.
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [*range(8, 257, 8), 512]

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in ATTENTION_TYPES

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    # vLLM 0.26 queries the layout. Later releases select one, and all of those are read in place.

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return (num_blocks, num_kv_heads, block_size, 2 * head_size)

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        from vllm.v1.attention.backends.utils import get_kv_cache_layout

        head_major = get_kv_cache_layout() == "HND"
        if include_num_layers_dimension:
            return (1, 2, 0, 3, 4) if head_major else (1, 0, 3, 2, 4)
        return (0, 1, 2, 3) if head_major else (0, 2, 1, 3)


@dataclass
class PagedKVMetadata:
    """References to vLLM's buffers, so that a CUDA graph replays with their current contents.

    The field names are those of vLLM's backends, which its drafters and cache connectors rely on.
    """

    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    # For each layer configuration, its first layer and the plan. None if no blocks can be shared.
    plans: dict[tuple, tuple[PagedKVImpl, pagedkv.Plan]] | None


class PagedKVMetadataBuilder(AttentionMetadataBuilder[PagedKVMetadata]):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if vllm_config.model_config.rswa_window is not None:
            raise ValueError("rswa_window must be None: pagedkv does not support R-SWA attention")

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> PagedKVMetadata:
        batch = common_attn_metadata
        if isinstance(batch.causal, Tensor):
            raise ValueError("causal must be one bool for the whole batch, got a tensor")
        # A drafter limits `max_seq_len` to `max_model_len`, but not always the lengths themselves.
        if batch.max_seq_len >= self.vllm_config.model_config.max_model_len:
            self._clamp_lengths(batch)
        can_share = self.vllm_config.cache_config.enable_prefix_caching and batch.num_reqs > 1
        return PagedKVMetadata(
            num_actual_tokens=batch.num_actual_tokens,
            max_query_len=batch.max_query_len,
            max_seq_len=batch.max_seq_len,
            query_start_loc=batch.query_start_loc,
            seq_lens=batch.seq_lens,
            block_table=batch.block_table_tensor,
            slot_mapping=batch.slot_mapping,
            causal=batch.causal,
            plans={} if can_share else None,
        )

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> PagedKVMetadata:
        self._clamp_lengths(common_attn_metadata)  # here `max_seq_len` does not bound them
        return self.build(0, common_attn_metadata)

    def update_draft_decode_metadata(self, metadata: PagedKVMetadata) -> None:
        """Discard the plans: the lengths have advanced, and another layer may run first."""
        if metadata.plans:
            metadata.plans.clear()

    def _clamp_lengths(self, batch: CommonAttentionMetadata) -> None:
        """Warm-up and draft batches can be longer than the model allows, and overrun their table.

        vLLM discards a warm-up's rows, and verifies draft tokens with the target model. A graph
        reads vLLM's buffer, so the clamp is in place. Other KV cache groups share that buffer, so
        a short table, such as an encoder's, must not lower the limit below `max_model_len`.
        """
        capacity = batch.block_table_tensor.shape[1] * self.kv_cache_spec.block_size
        batch.seq_lens.clamp_(max=max(capacity, self.vllm_config.model_config.max_model_len))


class PagedKVImpl(AttentionImpl[PagedKVMetadata]):
    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        chunk_lookback: int = -1,
        **unknown_options: Any,
    ) -> None:
        unsupported = [name for name, value in unknown_options.items() if value is not None]
        if chunk_lookback >= 0:
            unsupported.append("chunk_lookback")
        if attn_type not in ATTENTION_TYPES:
            unsupported.append(f"attn_type={attn_type}")
        if unsupported:
            raise ValueError(
                f"pagedkv does not support an attention layer with {', '.join(unsupported)}"
            )
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.alibi_slopes = None
        if alibi_slopes is not None:
            self.alibi_slopes = torch.tensor(alibi_slopes, dtype=torch.float32)
        # As in vLLM's backends: keys on the left and on the right, and -1 for all.
        self.sliding_window = (-1, -1) if sliding_window is None else (sliding_window - 1, 0)
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_format = get_kv_format(kv_cache_dtype)
        self.logits_soft_cap = logits_soft_cap or None
        self.attn_type = attn_type
        self.uses_cache = attn_type == AttentionType.DECODER
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        if isinstance(sinks, torch.nn.Parameter):
            # Weights are loaded into it later. In any other dtype, each call would convert it.
            sinks.data = sinks.data.float()
        self.sinks = sinks
        self._configuration = (
            self.num_kv_heads,
            self.sliding_window,
            self.logits_soft_cap,
            self.kv_format,
        )

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.uses_cache:
            k_cache, v_cache = self._split_cache(kv_cache)
            pagedkv.write_kv(
                key, value, k_cache, v_cache, slot_mapping, **self._get_format_options(layer)
            )

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: PagedKVMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError("output_scale must be None: pagedkv does not quantise its output")
        if attn_metadata is None:  # the memory profiling run
            return output.zero_()

        # Rows past the last offset are padding, so nothing is sliced. The offsets are passed even
        # with one query for each sequence, so that a graph captured on decode can replay a mixed
        # batch.
        offsets = attn_metadata.query_start_loc
        causal = self.uses_cache and attn_metadata.causal
        left_window = self.sliding_window[0]
        window = None
        if left_window >= 0:
            window = (left_window, 0 if causal else left_window)
        options: dict[str, Any] = {
            "scale": self.scale,
            "causal": causal,
            "window": window,
            "softcap": self.logits_soft_cap,
            "alibi_slopes": self.alibi_slopes,
            "sinks": self.sinks,
            **self._get_format_options(layer),
        }
        if not self.uses_cache:
            return pagedkv.varlen_attention(
                query, key, value, offsets, offsets, out=output, **options
            )
        table = attn_metadata.block_table
        lengths = attn_metadata.seq_lens
        batch = (query, *self._split_cache(kv_cache), table, lengths, offsets)
        if attn_metadata.plans is not None and self.alibi_slopes is None:
            options["plan"] = self._get_plan(attn_metadata.plans, batch, options)
        return pagedkv.paged_attention(*batch, out=output, **options)

    def _get_plan(self, plans: dict, batch: tuple, options: dict[str, Any]) -> pagedkv.Plan:
        """Return the plan that the layers with this configuration share.

        Their first layer plans in every forward pass, even on metadata that already has a plan. A
        CUDA graph therefore contains the planning, and each replay finds the current shared
        prefixes.
        """
        plan_key = (self._configuration, batch[0].shape)
        first_layer, plan = plans.get(plan_key, (self, None))
        if first_layer is self:
            with postpone_reports():
                plan = pagedkv.plan(*batch, **options)
            plans[plan_key] = self, plan
        return plan

    def _get_format_options(self, layer: Any) -> dict[str, Any]:
        if self.kv_format is None or not self.uses_cache:
            return {}
        return {"kv_format": self.kv_format, "k_scale": layer._k_scale, "v_scale": layer._v_scale}

    def _split_cache(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Return the key and value views of `[blocks, heads, block_size, 2 * head_size]`."""
        # The views are stored on the tensor, so they need no lookup and are freed with it.
        views = getattr(kv_cache, "_pagedkv_views", None)
        if views is None:
            data = kv_cache.detach()  # a plain view would refer back to `kv_cache`
            if self.kv_format is not None:
                data = data.view(torch.uint8)
            views = data.transpose(1, 2).tensor_split([self.head_size], dim=3)
            kv_cache._pagedkv_views = views  # type: ignore[attr-defined]
        return views[0], views[1]
