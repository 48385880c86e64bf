"""offline.py MODEL: an `LLM` with two workers that answers one prompt, and then waits for a line of input."""

import sys

import vllm.envs

vllm.envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"
llm = vllm.LLM(
    sys.argv[1],
    tensor_parallel_size=2,
    enforce_eager=True,
    dtype="float32",
    max_model_len=256,
    max_num_batched_tokens=256,
    max_num_seqs=4,
    kv_cache_memory_bytes=100_000_000,
    compilation_config={"custom_ops": ["none"]},
    worker_cls="cpu_worker.Worker",
)
print("answered", len(llm.generate("The capital of France is", use_tqdm=False)), flush=True)
input()
