"""--worker-cls cpu_worker.Worker: vLLM's own CPUWorker, with the kernels that PyPI's wheel lacks in plain torch."""

import torch
from vllm import _custom_ops as ops
from vllm.v1.worker.cpu_worker import CPUWorker


def slots(start, positions, table, out, size):
    for i in range(len(start) - 1):
        a, b = int(start[i]), int(start[i + 1])
        p = positions[a:b]
        out[a:b] = table[i][p // size].long() * size + p % size


def cache(key, value, kc, vc, slot, *a, **k):
    size, n = kc.shape[2], min(len(slot), len(key))
    ok = slot[:n] >= 0
    s = slot[:n][ok]
    kc[s // size, :, s % size] = key[:n][ok]
    vc[s // size, :, s % size] = value[:n][ok]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **k):
    size = key_cache.shape[2]
    for i, n in enumerate(seq_lens.tolist()):
        a, b = int(query_start_loc[i]), int(query_start_loc[i + 1])
        blocks = block_table[i, : -(-n // size)].long()
        K, V = (c[blocks].transpose(0, 1).flatten(1, 2)[:, :n] for c in (key_cache, value_cache))
        mask = torch.ones(b - a, n, dtype=torch.bool).tril(n - (b - a))
        output[a:b] = torch.nn.functional.scaled_dot_product_attention(
            query[a:b].transpose(0, 1), K, V, attn_mask=mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.gelu_new = None  # looked up, never called with custom_ops=none
torch.ops._C.compute_slot_mapping_kernel_impl = slots
ops.cpu_attn_get_scheduler_metadata = lambda **k: None
ops.cpu_attn_reshape_and_cache = cache
ops.cpu_attention_with_kv_cache = attend


class Worker(CPUWorker):
    pass
