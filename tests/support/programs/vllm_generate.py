"""Generate greedily with vLLM in a separate process: vllm_generate.py JOB.json RESULT.json"""

import json
import sys
from pathlib import Path


def main():
    import vllm
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.v1.executor import uniproc_executor

    # vLLM 0.26 picks a free port and binds it seconds later, when another engine may have taken it.
    # Later releases use a file themselves.
    store = Path(sys.argv[2]).with_suffix(".store").absolute().as_uri()
    uniproc_executor.get_distributed_init_method = lambda *address: store

    # Given the class, vLLM need not start a second Python to inspect it.
    vllm.ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)

    job = json.loads(Path(sys.argv[1]).read_text())
    engine = vllm.LLM(**job["options"])
    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=job["tokens"], ignore_eos=True, logprobs=0, detokenize=False
    )
    prompts = [{"prompt_token_ids": ids} for ids in job["prompts"]]
    samples = [result.outputs[0] for result in engine.generate(prompts, sampling, use_tqdm=False)]
    steps = [
        [(token, step[token].logprob) for token, step in zip(sample.token_ids, sample.logprobs)]
        for sample in samples
    ]
    config = engine.llm_engine.vllm_config.compilation_config
    result = {"steps": steps, "graphs": config.cudagraph_mode.name, "mode": int(config.mode)}
    Path(sys.argv[2]).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
