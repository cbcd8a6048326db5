"""A real vLLM 0.2.1 to 0.6, patched, generates on the CPU. scripts/check_vllm.py installs it.

The scheduler, block manager, cache engine, model runner and attention layers are vLLM's. Its
requests for a GPU are redirected to the CPU, and the model needs none of its other kernels.
"""

import collections
import contextlib
import ctypes
import functools
import importlib.util
import os
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch

import pagedkv
from pagedkv.integrations import vllm_legacy
from pagedkv.integrations.common.vllm_versions import get_installed_version
from pagedkv.versions import parse_release

RELEASE = parse_release(get_installed_version()) if importlib.util.find_spec("vllm") else ()
if not (0, 2, 1) <= RELEASE < (0, 7) or torch.cuda.is_available():
    pytest.skip("needs an old vLLM and no GPU: run scripts/check_vllm.py", allow_module_level=True)

VOCABULARY_SIZE = 128
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}


def require_release(*release):
    return pytest.mark.skipif(release > RELEASE, reason=f"needs vLLM {release}")


class RedirectGpuToCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device:  # vLLM rejects a configuration that names the CPU
            return function(*args, **(kwargs or {}))
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        kwargs = {name: self.redirect_device(value) for name, value in (kwargs or {}).items()}
        kwargs.pop("pin_memory", None)
        return function(*map(self.redirect_device, args), **kwargs)

    def redirect_device(self, value):
        on_gpu = isinstance(value, (str, torch.device)) and str(value).startswith("cuda")
        return "cpu" if on_gpu else value


def emulate_xformers_prefill(q, k, v, attn_bias, p, scale, op=None):
    """xformers, which vLLM keeps for prompts with no history, has no CPU kernel."""
    mask = attn_bias.materialize((q.shape[1], k.shape[1]))
    scores = torch.einsum("bq...d,bk...d->b...qk", q.float(), k.float()) * scale + mask
    return torch.einsum("b...qk,bk...d->bq...d", scores.softmax(-1), v.float()).to(q).contiguous()


@pytest.fixture(scope="module", autouse=True)
def mock_gpu(tmp_path_factory):
    # vLLM's extension names the driver's library, but calls it only from kernels that never run.
    driver = str(tmp_path_factory.mktemp("driver") / "libcuda.so.1")
    command = ["cc", "-shared", "-xc", os.devnull, "-Wl,-soname,libcuda.so.1", "-o", driver]
    subprocess.run(command, check=True)
    ctypes.CDLL(driver)
    sys.setdlopenflags(os.RTLD_LAZY)

    vllm_legacy.patch()
    import vllm.utils
    import xformers.ops

    for name, module in list(sys.modules.items()):
        if name.startswith(vllm.__name__) and "get_ip" in vars(module):
            module.get_ip = lambda: "127.0.0.1"  # the original uses the network

    memory = 1 << 23
    cuda = {
        "get_device_capability": lambda *device: (8, 0),
        "get_device_properties": lambda device: types.SimpleNamespace(total_memory=memory),
        "mem_get_info": mock.Mock(side_effect=((memory - n, memory) for n in range(1000))),
        "max_memory_allocated": lambda *device: 0,
        "device_count": lambda: 1,
        "current_device": lambda: "cpu",
        "stream": lambda stream: contextlib.nullcontext(),
    }
    no_op_functions = ("set_device", "synchronize", "reset_peak_memory_stats")
    for name in (*no_op_functions, "Stream", "Event", "current_stream"):
        cuda[name] = mock.MagicMock()
    init_process_group, new_group = (
        torch.distributed.init_process_group,
        torch.distributed.new_group,
    )
    distributed = {
        "init_process_group": lambda **nccl: init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        ),
        "new_group": lambda ranks, **nccl: new_group(ranks),
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict("os.environ", OFFLINE))
        stack.enter_context(mock.patch.multiple(torch.distributed, **distributed))
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        stack.enter_context(
            mock.patch.object(
                xformers.ops, "memory_efficient_attention_forward", emulate_xformers_prefill
            )
        )
        stack.enter_context(RedirectGpuToCpu())
        yield
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A random model with one KV head, saved in `model.directory`."""
    import tokenizers
    import transformers

    torch.manual_seed(0)
    config = transformers.GPTBigCodeConfig(
        vocab_size=VOCABULARY_SIZE, n_positions=1024, n_embd=256, n_layer=2, n_head=4,
        activation_function="gelu", initializer_range=0.08, bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    model = transformers.GPTBigCodeForCausalLM(config).eval()
    model.directory = str(tmp_path_factory.mktemp("model"))
    model.save_pretrained(model.directory)
    word_model = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY_SIZE)}, "0")
    tokenizer = tokenizers.Tokenizer(word_model)
    tokenizer.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(
        model.directory
    )
    return model


@pytest.fixture
def calls(monkeypatch):
    """Count vLLM's calls of each pagedkv op."""
    counts = collections.Counter()

    def count_call(name, op, *args, **kwargs):
        counts[name] += 1
        return op(*args, **kwargs)

    for name in ("write_kv", "copy_blocks", "swap_blocks", "merge_states"):
        monkeypatch.setattr(
            pagedkv, name, functools.partial(count_call, name, getattr(pagedkv, name))
        )
    # Both kinds of attention pass here, also from FlashAttention's batched functions.
    find_call = pagedkv.ops.attention.eager.find_call
    monkeypatch.setattr(
        pagedkv.ops.attention.eager,
        "find_call",
        lambda op, *args: count_call(op, find_call, op, *args),
    )
    return counts


def start_engine(model, dtype="float32", blocks=None, **options):
    """vLLM chooses its FlashAttention backend for 16-bit models, and xformers for float32."""
    import vllm

    if RELEASE >= (0, 2, 6):
        options["enforce_eager"] = True
    if RELEASE >= (0, 3, 3):
        options["device"] = "cuda"
    if RELEASE < (0, 4, 0):  # it expects one engine in a process
        from vllm.model_executor.parallel_utils.parallel_state import destroy_model_parallel

        destroy_model_parallel()
    if blocks and RELEASE >= (0, 4, 0):
        name = "num_gpu_blocks_override" if RELEASE >= (0, 4, 1) else "forced_num_gpu_blocks"
        options[name] = blocks
    elif blocks:
        options["gpu_memory_utilization"] = (blocks + 0.5) * 2 * 2 * 16 * 64 * 4 / (1 << 23)
    options.setdefault("max_model_len", 1024)
    return vllm.LLM(model.directory, dtype=dtype, swap_space=0.01, max_num_seqs=16, **options)


def create_prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(VOCABULARY_SIZE, (n,), generator=generator).tolist() for n in lengths]


def measure_max_error(engine, model, prompt_ids, samples=1, tokens=6):
    """Sample, and compare the log-probability of each token with transformers'."""
    import vllm

    sampling = vllm.SamplingParams(n=samples, max_tokens=tokens, ignore_eos=True, logprobs=1)
    results = engine.generate(prompt_token_ids=prompt_ids, sampling_params=sampling, use_tqdm=False)
    errors = []
    for result in results:
        for sample in result.outputs:
            ids = [*result.prompt_token_ids, *sample.token_ids]
            with torch.no_grad():
                expected = model(torch.tensor([ids])).logits[0, -tokens - 1 : -1].log_softmax(-1)
            for token, logprobs, row in zip(sample.token_ids, sample.logprobs, expected):
                errors.append(
                    getattr(logprobs[token], "logprob", logprobs[token]) - row[token].item()
                )
    assert len(errors) == len(prompt_ids) * samples * tokens
    return torch.tensor(errors).abs().max().item()


# A bug in attention changes a log-probability of this model by about 1.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.15}
each_backend = pytest.mark.parametrize(
    "dtype",
    ["float32", pytest.param("bfloat16", marks=require_release(0, 4, 3))],
    ids=["xformers", "flash"],
)


@each_backend
@pytest.mark.parametrize("lengths", [(5, 30, 16), (600, 3)], ids=["v1", "v2"])
def test_decode(model, calls, dtype, lengths):
    assert (
        measure_max_error(start_engine(model, dtype), model, create_prompts(*lengths))
        < TOLERANCES[dtype]
    )
    assert calls["write_kv"] >= 12 and calls["paged_attention"] >= 10
    assert bool(calls["varlen_attention"]) == (dtype == "bfloat16")


@each_backend
def test_forks_are_copied_and_preempted_requests_swapped(model, calls, dtype):
    forks = RELEASE < (0, 6, 4)  # later, each sample is a separate request
    options = {} if forks else {"preemption_mode": "swap"}
    engine = start_engine(model, dtype, blocks=14, max_model_len=128, **options)
    error = measure_max_error(engine, model, create_prompts(20, 25, 18), samples=3, tokens=24)
    assert error < TOLERANCES[dtype]
    assert bool(calls["copy_blocks"]) == forks and calls["swap_blocks"]


@require_release(0, 4, 0)
@each_backend
def test_cached_prefix(model, calls, dtype):
    engine = start_engine(model, dtype, enable_prefix_caching=True)
    shared, *endings = create_prompts(40, 3, 20, 9)
    for batch in ([shared + endings[0]], [shared + endings[1], shared + endings[2]]):
        assert measure_max_error(engine, model, batch) < TOLERANCES[dtype]
    # Five decode steps for each batch, and the second one's prefill, in each of two layers.
    assert calls["paged_attention"] == 22


@require_release(0, 4, 0)
@each_backend
def test_prompts_with_and_without_a_cached_prefix_share_a_batch(model, dtype):
    engine = start_engine(model, dtype, enable_prefix_caching=True)
    shared, ending, uncached = create_prompts(40, 3, 90)
    for batch in ([shared], [shared + ending, uncached]):
        assert measure_max_error(engine, model, batch) < TOLERANCES[dtype]


@require_release(0, 4, 0)
def test_requests_that_share_a_prefix_are_swapped(model, calls):
    engine = start_engine(model, blocks=20, max_model_len=128, enable_prefix_caching=True)
    shared, *endings = create_prompts(32, *[3] * 5)
    batch = [shared + ending for ending in endings]
    assert measure_max_error(engine, model, batch, samples=3, tokens=24) < TOLERANCES["float32"]
    assert calls["swap_blocks"]


@require_release(0, 4, 2)
@each_backend
def test_chunked_prefill_beside_decode(model, calls, dtype):
    engine = start_engine(model, dtype, enable_chunked_prefill=True, max_num_batched_tokens=24)
    assert measure_max_error(engine, model, create_prompts(5, 70, 33)) < TOLERANCES[dtype]
    assert bool(calls["merge_states"]) == (dtype == "float32")


@require_release(0, 4, 0)
def test_fp8_cache(model):
    name = "fp8" if RELEASE >= (0, 4, 1) else "fp8_e5m2"
    with mock.patch("vllm.config.CacheConfig._verify_cache_dtype"):  # it looks for nvcc
        engine = start_engine(model, kv_cache_dtype=name)
    assert TOLERANCES["float32"] < measure_max_error(engine, model, create_prompts(5, 30, 16)) < 0.5
