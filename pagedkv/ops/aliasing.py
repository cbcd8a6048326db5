"""Values that are a view of the keys, which a write therefore omits."""

from __future__ import annotations

from typing import Mapping, Sequence
from weakref import WeakValueDictionary

from torch import Tensor

from pagedkv.core import scales
from pagedkv.core.arguments import Specs
from pagedkv.core.overlap import OverlapCheck, is_leading_view
from pagedkv.core.specs import AttentionSpec, CacheSpec, TensorSpec

# By the addresses of the keys and the values, for as long as the keys' tensor lives.
_shifted_caches: WeakValueDictionary[tuple[int, int], Tensor] = WeakValueDictionary()


def allow_shifted_caches(k_cache: Tensor, v_cache: Tensor) -> None:
    """For an engine whose caches are views of one pool, and whose tables never overlap them."""
    _shifted_caches[k_cache.data_ptr(), v_cache.data_ptr()] = k_cache


def check_without_values(name: str, k: CacheSpec, v_scale: float | TensorSpec | None) -> None:
    """A write of keys alone, because the values are a view of them. `name` is the missing one."""
    if k.quantised:
        raise TypeError(
            f"{name} must be a tensor, since {k.kv_format} values cannot be a view of the keys, "
            "got None"
        )
    if isinstance(k.scale, float) and isinstance(v_scale, float):
        scales.check_host_scales(k.scale, v_scale, must_be_equal=True)


def create_overlap_check(
    names: Sequence[str],
    specs: Specs,
    written_names: Sequence[str],
    row_names: tuple[str, str],
    caches: tuple[CacheSpec, CacheSpec | None],
) -> OverlapCheck:
    """The check for a call that may write the rows `row_names` to `k_cache` and `v_cache`.

    The caches may overlap where both get the same bytes: the values are a view of the keys in the
    rows as in the caches, and have the same scale.
    """
    k, v = caches
    has_equal_bytes = (
        v is not None and not k.quantised and isinstance(k.scale, float) and k.scale == v.scale
    )

    def is_view_of_keys(k_name: str, v_name: str, addresses: Mapping[int, int]) -> bool:
        # An empty tensor has no address.
        offset = addresses.get(names.index(v_name), 0) - addresses.get(names.index(k_name), 0)
        return is_leading_view(specs[v_name], specs[k_name], offset)

    def is_exempt(first: int, second: int, addresses: Mapping[int, int]) -> bool:
        if (names[first], names[second]) != ("k_cache", "v_cache"):
            return False
        if (addresses[first], addresses[second]) in _shifted_caches:
            return True
        if row_names[1] not in specs:
            return True  # `check_view_of_keys` applies
        return (
            has_equal_bytes
            and is_view_of_keys("k_cache", "v_cache", addresses)
            and is_view_of_keys(*row_names, addresses)
        )

    written_indices = {names.index(name) for name in written_names}
    return OverlapCheck(names, [specs.get(name) for name in names], written_indices, is_exempt)


def check_view_of_keys(
    name: str, k_cache: Tensor, v_cache: Tensor, has_addresses: bool = True
) -> None:
    """`name` is the omitted argument. The tensors of a trace have no addresses to compare."""
    shared = not has_addresses or v_cache.data_ptr() == k_cache.data_ptr()
    if not shared or (
        v_cache.stride() != k_cache.stride()
        and _get_significant_strides(v_cache) != _get_significant_strides(k_cache)
    ):
        raise ValueError(
            f"{name} may be None only if v_cache is k_cache[..., :v_head_dim], got a separate "
            "v_cache"
        )


def needs_alias_check(spec: AttentionSpec) -> bool:
    """Return whether every call must compare the addresses of `k_cache` and `v_cache`.

    `spec` holds no addresses, so the result cannot be cached with it.
    """
    return spec.k.quantised or spec.appends_keys_only


def check_attention_aliasing(spec: AttentionSpec, k_cache: Tensor, v_cache: Tensor) -> None:
    if not spec.k.quantised:
        check_view_of_keys("v_new", k_cache, v_cache)
    elif k_cache.data_ptr() == v_cache.data_ptr() and spec.k.blocks:
        raise ValueError(f"v_cache must be a separate cache in {spec.k.kv_format}, got k_cache")


def _get_significant_strides(cache: Tensor) -> list[int]:
    """Return the strides, with 0 for each axis of one element, whose stride is arbitrary."""
    return [stride if size > 1 else 0 for size, stride in zip(cache.shape, cache.stride())]
