"""PyTorch's side of gpu.py: a Llama with float32 weights that computes in bfloat16, and recomputes nothing.

python benchmarks/gpu_pytorch.py gpu|cpu STEPS key=value ...
"""

import json
import sys
import time

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

FUSED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]

Shape = dict[str, int]  # By maxdata's keys.


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, self.head_dim = shape["base_emb_dim"], shape["head_dim"]
        self.heads = [shape["base_num_query_heads"], shape["base_num_kv_heads"], shape["base_num_kv_heads"]]
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.qkv = nn.Linear(width, sum(self.heads) * self.head_dim, bias=False)
        self.out = nn.Linear(self.heads[0] * self.head_dim, width, bias=False)
        self.gate_and_up = nn.Linear(width, 2 * shape["base_mlp_dim"], bias=False)
        self.down = nn.Linear(shape["base_mlp_dim"], width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotated(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)

        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
        query, key, value = heads.split(self.heads, 1)
        context = functional.scaled_dot_product_attention(
            rotated(query), rotated(key), value, is_causal=True, enable_gqa=True
        )
        x = x + self.out(context.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Loss(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(shape["base_emb_dim"], 1e-5)
        self.logits = nn.Linear(shape["base_emb_dim"], shape["vocab_size"], bias=False)

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(self.logits(self.norm(x)).flatten(0, 1).float(), targets.flatten())


class Llama(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape["vocab_size"], shape["base_emb_dim"])
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape["base_num_decoder_layers"]))
        self.loss = Loss(shape)
        frequencies = 10_000 ** (-torch.arange(0, shape["head_dim"], 2) / shape["head_dim"])
        angles = torch.arange(shape["max_target_length"])[:, None] * frequencies
        self.rope = angles.cos(), angles.sin()
        for block in (*self.layers, self.loss):  # The layers then share one compilation.
            block.compile(fullgraph=True)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens[:, :-1]).bfloat16()
        for layer in self.layers:
            x = layer(x, *self.rope)
        return self.loss(x, tokens[:, 1:])


def main(platform: str, steps: str, *settings: str) -> None:
    shape = {key: int(value) for key, value in (setting.split("=") for setting in settings)}
    device = "cuda" if platform == "gpu" else "cpu"
    rows, length = shape["per_device_batch_size"], shape["max_target_length"]
    with torch.device(device):
        model, tokens = Llama(shape), torch.randint(shape["vocab_size"], (rows, length + 1))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    seconds, losses = [], []
    for _ in range(int(steps)):
        started = time.perf_counter()
        with torch.autocast(device, torch.bfloat16), sdpa_kernel(FUSED):
            loss = model(tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # This waits for the whole step.
        seconds.append(time.perf_counter() - started)
    result = {
        "torch": torch.__version__,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "tokens": rows * length,
        "seconds": seconds,
        "peak_bytes": torch.cuda.max_memory_allocated() if platform == "gpu" else None,
        "is_right": losses[-1] < losses[0],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
