from typing import Any, Sequence

from torch import Tensor

from pagedkv.core.specs import (
    AttentionSpec,
    AttentionTensors,
    MoveSpec,
    SlotSpec,
    TensorSpec,
)

architectures: str
toolkit: tuple[int, int]
max_separate_parts: int
attention_tensor_names: tuple[str, ...]

class Unsupported(ValueError): ...
class MissingKernels(Unsupported): ...

class Attention:
    plan_size: int
    def __init__(self, spec: AttentionSpec) -> None: ...
    def scratch_bytes(self, planned: bool) -> int: ...
    def describe(self) -> dict[str, Any]: ...
    def launch(
        self, tensors: AttentionTensors, scratch: Tensor | None, flag: int, code: int, stream: int
    ) -> None: ...

class SlotTransfer:
    def __init__(self, spec: SlotSpec, gather: bool, flag: int, code: int) -> None: ...
    def launch(self, stream: int, *tensors: Tensor | None) -> None: ...

class BlockMove:
    def __init__(self, spec: MoveSpec, flag: int, code: int) -> None: ...
    def launch(
        self,
        sources: Sequence[Tensor],
        targets: Sequence[Tensor],
        pairs: Tensor,
        claims: Tensor | None,
        uses_host_memory: bool,
        stream: int,
    ) -> None: ...

def merge_states(
    outs: Sequence[Tensor],
    lses: Sequence[Tensor],
    count: int,
    out_spec: TensorSpec,
    out: Tensor,
    lse: Tensor,
    stream: int,
) -> None: ...
def instances() -> list[dict[str, Any]]: ...
