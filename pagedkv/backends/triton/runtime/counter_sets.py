"""Allocate the split-KV arrival counters; `counters.py` has their layout.

Launches that may overlap need different sets: each stream has one, and so has each stream of each
graph, for the lifetime of the graph. The memory comes from the driver, because torch would take it
from a graph's private pool, where no allocation may persist.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections import defaultdict, deque
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import NamedTuple, Tuple

import torch

from pagedkv.backends.triton.runtime.counters import PHASE_STEP, SET_SIZE
from pagedkv.cuda_driver import (
    call_driver,
    get_current_context,
    relax_capture_mode,
    use_primary_context,
)

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_NO_DESTRUCTOR_SYNC = 1  # CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
_MOVE_REFERENCE = 1  # CU_GRAPH_USER_OBJECT_MOVE
_SEMAPHORE_BYTES = 32  # sizeof(sem_t)
# This bound keeps a capture's time constant, and still reclaims the sets of destroyed graphs soon.
_LEASES_POLLED_PER_CAPTURE = 8

_SetKey = Tuple[int, int, int, int]  # GPU, context or 0, stream, capture ID or -1

_libc = ctypes.CDLL(None)
_libc.malloc.restype = c_void_p


class _Lease(NamedTuple):
    """A graph's set. CUDA posts the semaphore once the graph is destroyed and its launches end.

    It does so from an internal thread, which must not wait for the GIL.
    """

    key: _SetKey
    semaphore: c_void_p


_lock = threading.Lock()
_sets: dict[_SetKey, int] = {}
_leases: deque[_Lease] = deque()
_free_sets: dict[int, list[int]] = defaultdict(list)


def get_counter_set(gpu: int | None, stream: int) -> int:
    """Return the address of the set for `stream` of the current `gpu` (None: the interpreter)."""
    if gpu is None:
        return _get_host_set()
    if torch._C._cuda_isCurrentStreamCapturing():
        return _get_graph_set(gpu, stream)
    # Each green context has a separate default stream.
    key = (gpu, 0 if stream else get_current_context(), stream, -1)
    if key not in _sets:
        _sets.setdefault(key, _allocate_set(gpu))
    return _sets[key]


def _get_graph_set(gpu: int, stream: int) -> int:
    status, capture_id, graph = c_int(), c_uint64(), c_void_p()
    results = (byref(status), byref(capture_id), byref(graph), None, None)
    call_driver("cuStreamGetCaptureInfo_v2", c_void_p(stream), *results)
    key = (gpu, 0, stream, capture_id.value)
    with _lock:
        if key not in _sets:
            _reclaim_sets()
            semaphore = _post_on_destruction(graph)
            _sets[key] = _free_sets[gpu].pop() if _free_sets[gpu] else _allocate_set(gpu)
            _leases.append(_Lease(key, semaphore))
        return _sets[key]


def _post_on_destruction(graph: c_void_p) -> c_void_p:
    # Not a ctypes buffer, which Python would free at exit, before the graph is destroyed.
    semaphore, user_object = c_void_p(_libc.malloc(_SEMAPHORE_BYTES)), c_void_p()
    _libc.sem_init(semaphore, 0, 0)
    call_driver(
        "cuUserObjectCreate", byref(user_object), semaphore, _libc.sem_post, 1, _NO_DESTRUCTOR_SYNC
    )
    call_driver("cuGraphRetainUserObject", graph, user_object, 1, _MOVE_REFERENCE)
    return semaphore


def _reclaim_sets() -> None:
    for _ in range(min(len(_leases), _LEASES_POLLED_PER_CAPTURE)):
        lease = _leases.popleft()
        if _libc.sem_trywait(lease.semaphore) == 0:
            _free_sets[lease.key[0]].append(_sets.pop(lease.key))
            _libc.free(lease.semaphore)
        else:
            _leases.append(lease)


def _allocate_set(gpu: int) -> int:
    """Return the address of a zeroed set on `gpu`. This may run inside a capture."""
    memory, stream = c_uint64(), c_void_p()
    with use_primary_context(gpu), relax_capture_mode():
        call_driver("cuMemAlloc_v2", byref(memory), c_size_t(4 * SET_SIZE))
        call_driver("cuStreamCreate", byref(stream), _NON_BLOCKING)
        call_driver("cuMemsetD32Async", memory, 0, c_size_t(SET_SIZE), stream)
        call_driver("cuStreamSynchronize", stream)
        call_driver("cuStreamDestroy_v2", stream)
    return memory.value


@functools.lru_cache(maxsize=None)
def _allocate_host_set() -> ctypes.Array[ctypes.c_int32]:
    return (ctypes.c_int32 * SET_SIZE)()


def _get_host_set() -> int:
    counters = _allocate_host_set()
    # Unlike a GPU, the interpreter can stop between two programs, as for a KeyboardInterrupt.
    if counters[0] % PHASE_STEP.value:
        ctypes.memset(counters, 0, ctypes.sizeof(counters))
    return ctypes.addressof(counters)
