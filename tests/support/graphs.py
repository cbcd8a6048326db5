"""Capturing calls in CUDA graphs, and replaying them on other batches."""

import torch

from tests.support.batch import Batch


def capture_graph(function, stream=None):
    """Call `function` once to warm up, then capture it on `stream`. Return `(graph, result)`."""
    function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # torch.cuda.graph would also collect garbage, which takes longer than the test.
    with torch.cuda.stream(stream or torch.cuda.Stream()):
        graph.capture_begin()
        try:
            result = function()
        finally:
            graph.capture_end()
    return graph, result


def check_replays(ops, captured_case, cases):
    """Capture `captured_case` with `ops`, and check two replays on each of `cases`.

    Returns the graph's `(out, lse)`.
    """
    captured = Batch(ops, captured_case)
    graph, result = capture_graph(captured.run)
    for case in cases:
        batch = Batch(ops, case)
        overwrite_arguments(captured, batch)
        for _ in range(2):
            graph.replay()
            batch.assert_caches_appended(captured.arguments)
            batch.assert_close_to_reference(*result)
    return result


def overwrite_arguments(captured, batch):
    """Copy the tensor arguments of `batch` into those of the batch `captured`."""
    for name, value in batch.arguments.items():
        if torch.is_tensor(value):
            captured.arguments[name].copy_(value)
