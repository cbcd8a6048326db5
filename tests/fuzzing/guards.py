"""The public ops, run on copies of their tensors that are surrounded by guard bytes."""

import contextlib
import functools
import inspect

import torch
from torch.overrides import TorchFunctionMode

import pagedkv
from pagedkv.ops.attention.plans import Plan
from tests.support.setups import OP_NAMES, Ops

GUARD_BYTES = 4096
GUARD_VALUE = 0xFF  # NaN in every float format, and -1 as an index
ALIGNMENT = 16  # the largest alignment that the ops may assume


def find_tensors(value):
    """Return the tensors in `value`, which may be nested lists and tuples."""
    if isinstance(value, (list, tuple)) and not isinstance(value, Plan):
        return [tensor for item in value for tensor in find_tensors(item)]
    return [value] if torch.is_tensor(value) else []


def map_tensors(function, value):
    """Return `value` with `function` applied to each of its tensors."""
    if isinstance(value, (list, tuple)) and not isinstance(value, Plan):
        return type(value)(map_tensors(function, item) for item in value)
    return function(value) if torch.is_tensor(value) else value


def get_storage_address(tensor):
    """Return the address of the storage of `tensor`."""
    return tensor.untyped_storage().data_ptr()


def create_guard_bytes(byte_count, device):
    """Return `byte_count` guard bytes on `device`."""
    return torch.full((byte_count,), GUARD_VALUE, dtype=torch.uint8, device=device)


class Arena:
    """The storages of `tensors`, copied into one buffer with `guard_size` bytes between them.

    `transfer` copies that buffer to the memory in which the op accesses it.
    """

    def __init__(self, tensors, transfer, guard_size):
        self.tensors = tensors
        self.byte_ranges = {}
        end = guard_size
        storages = {get_storage_address(tensor): tensor.untyped_storage() for tensor in tensors}
        for key, storage in storages.items():
            self.byte_ranges[key] = slice(end, end + storage.nbytes())
            end += storage.nbytes() + (
                guard_size + -storage.nbytes() % ALIGNMENT if guard_size else 0
            )
        self.expected_memory = create_guard_bytes(end, tensors[0].device)
        for key, storage in storages.items():
            self.expected_memory[self.byte_ranges[key]] = (
                self.expected_memory[:0].clone().set_(storage)
            )
        self.memory = transfer(self.expected_memory)

    def view(self, tensor, memory):
        """Return the copy of `tensor` in the buffer `memory`."""
        elements = memory[self.byte_ranges[get_storage_address(tensor)]].view(tensor.dtype)
        offset = elements.storage_offset() + tensor.storage_offset()
        return elements.as_strided(tensor.shape, tensor.stride(), offset)

    def copy_back(self, written):
        """Copy the `written` tensors back, and check that no other byte has changed.

        Returns None, or the address of the storage nearest to the first changed byte, and a
        message.
        """
        after = self.memory.to(self.expected_memory.device)
        for tensor in written:
            if get_storage_address(tensor) in self.byte_ranges:
                self.view(tensor, self.expected_memory).copy_(
                    tensor.copy_(self.view(tensor, after))
                )
        if torch.equal(after, self.expected_memory):
            return None
        first = int(torch.nonzero(after != self.expected_memory)[0])
        key, byte_range = min(
            self.byte_ranges.items(),
            key=lambda item: max(item[1].start - first, first + 1 - item[1].stop),
        )
        return key, f"byte {first - byte_range.start} of the {byte_range.stop - byte_range.start}"


class GuardedAllocations(TorchFunctionMode):
    """Fills an op's allocations (results, plans, workspaces) with NaN and adds guard bytes."""

    def __init__(self):
        super().__init__()
        self.guards = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function not in (torch.Tensor.new_empty, torch.empty_like) or not result.is_contiguous():
            return result
        size = result.numel() * result.element_size()
        memory = create_guard_bytes(size + 2 * GUARD_BYTES, result.device)
        before, inside, after = memory.split([GUARD_BYTES, size, GUARD_BYTES])
        self.guards += [before, after]
        return inside.view(result.dtype).view(result.shape)


def get_written_tensors(name, arguments):
    """Return the tensors among `arguments` that the op `name` may write."""
    names = {"copy_blocks": ["caches"], "swap_blocks": ["targets"]}.get(name, ["out"])
    if name == "write_kv" or (name == "paged_attention" and arguments.get("k_new") is not None):
        names = [*names, "k_cache", "v_cache"]
    return find_tensors([arguments.get(argument) for argument in names])


class GuardedOps(Ops):
    """Ops that take and return tensors on `device`, but run on the device of `ops`.

    A call fails if it changes anything but the tensors that it should write. Without `use_guards`,
    each storage is a separate allocation, so that compute-sanitizer detects out-of-bounds reads
    too.
    """

    def __init__(self, ops, device, use_guards=True):
        super().__init__(ops.backend, ops.device)
        self.device = torch.device(device)
        self.supports = ops.supports
        self.is_large = self.device.type == "cuda"
        self._ops = ops
        self._guard_size = GUARD_BYTES if use_guards else 0
        self._last_call = None
        for name in OP_NAMES:
            setattr(self, name, functools.partial(self._call_op, name))

    def format_last_call(self):
        """Return the name of the last op called, with its arguments' dtypes, shapes and strides."""

        def format_tensor(tensor):
            dtype = str(tensor.dtype).replace("torch.", "")
            strides = "" if tensor.is_contiguous() else f" strides {list(tensor.stride())}"
            return f"{dtype}{list(tensor.shape)}{strides}"

        name, arguments = self._last_call or ("none", {})
        printed_arguments = {**arguments, "plan": "given"} if arguments.get("plan") else arguments
        fields = (
            f"{key}={map_tensors(format_tensor, value)!s:.200}"
            for key, value in printed_arguments.items()
        )
        return f"{name}({', '.join(fields)})"

    def _create_arenas(self, tensors, transfer):
        groups = {}
        for tensor in tensors:
            groups.setdefault(None if self._guard_size else get_storage_address(tensor), []).append(
                tensor
            )
        return [Arena(group, transfer, self._guard_size) for group in groups.values()]

    def _call_op(self, name, *args, pinned=(), pageable=(), **kwargs):
        """`pinned` and `pageable` name the arguments that stay in host memory."""
        arguments = inspect.signature(getattr(pagedkv, name)).bind(*args, **kwargs).arguments
        self._last_call = name, arguments
        on_device = [key for key in arguments if key not in (*pinned, *pageable)]
        transfers = [
            (on_device, lambda memory: memory.to(self._ops.device, copy=True, non_blocking=True)),
            (pinned, lambda memory: memory.cpu().pin_memory()),
            (pageable, lambda memory: memory.to("cpu", copy=True)),
        ]
        arenas, copies = [], {}
        for keys, transfer in transfers:
            for arena in self._create_arenas(
                find_tensors([arguments[key] for key in keys]), transfer
            ):
                arenas.append(arena)
                copies.update({id(t): arena.view(t, arena.memory) for t in arena.tensors})
        copied_arguments = {
            key: map_tensors(lambda t: copies[id(t)], value) for key, value in arguments.items()
        }

        allocations = GuardedAllocations()
        try:
            with allocations if self._guard_size else contextlib.nullcontext():
                result = getattr(self._ops, name)(**copied_arguments)
        finally:
            self._check_writes(name, arguments, arenas, allocations.guards)
        return map_tensors(lambda tensor: tensor.to(self.device), result)

    def _check_writes(self, name, arguments, arenas, guards):
        guards = torch.cat(guards) if guards else create_guard_bytes(0, self.device)
        if self.on_gpu:
            torch.cuda.synchronize(self._ops.device)
        assert (guards.to(self.device) == GUARD_VALUE).all(), (
            "wrote outside a tensor that it allocated"
        )
        for change in (arena.copy_back(get_written_tensors(name, arguments)) for arena in arenas):
            if change is not None:
                argument_names = [
                    key
                    for key, value in arguments.items()
                    if change[0] in map(get_storage_address, find_tensors(value))
                ]
                raise AssertionError(
                    f"changed {change[1]} in the storage of {', '.join(argument_names)}"
                )


def catch_metadata_error(call):
    """Run `call`, and return `(result, reported)`: whether it caused a `MetadataError`.

    `result` is None if the error was raised by `call` itself, and not deferred.
    """
    result = None
    try:
        result = call()
        pagedkv.check_errors()
    except pagedkv.MetadataError:
        return result, True
    return result, False
