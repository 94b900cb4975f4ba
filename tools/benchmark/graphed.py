"""A hand-written decoding step in a CUDA graph, which stands in for an engine such as vLLM.

It is timed, and its tokens mean nothing: every step runs at the mean length of the context, and
prefill, scheduling and the transfer of weights cost it nothing.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmark.workloads import Workload


def fuse(*modules: Any) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of one linear layer that does the work of several."""
    weight = torch.cat([module.weight for module in modules])
    return weight, None if modules[0].bias is None else torch.cat([m.bias for m in modules])


class GraphedDecoder:
    @torch.no_grad()
    def __init__(self, model: Any, workload: Workload) -> None:
        config = model.config
        self.model, self.new_tokens = model, workload.new_tokens
        self.is_opt = config.model_type == "opt"
        self.body = model.model.decoder if self.is_opt else model.model
        self.heads = config.num_attention_heads
        self.kv_heads = getattr(config, "num_key_value_heads", self.heads)
        rows, size = workload.prompts * workload.group, config.hidden_size // self.heads
        length = workload.prompt_tokens + workload.new_tokens // 2
        like = {"device": model.device, "dtype": model.dtype}
        self.caches = torch.randn(
            len(self.body.layers), 2, rows, self.kv_heads, length, size, **like
        )
        self.cos, self.sin = torch.rand(2, size, **like)
        self.tokens = torch.zeros(rows, dtype=torch.long, device=model.device)
        attentions = [layer.self_attn for layer in self.body.layers]
        self.qkv = [fuse(each.q_proj, each.k_proj, each.v_proj) for each in attentions]
        if not self.is_opt:
            self.up = [fuse(layer.mlp.gate_proj, layer.mlp.up_proj) for layer in self.body.layers]

        self.step()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.step()

    def attend(self, x: Tensor, number: int) -> Tensor:
        heads, kv_heads, cache = self.heads, self.kv_heads, self.caches[number]
        qkv = functional.linear(x, *self.qkv[number]).view(len(x), heads + 2 * kv_heads, -1)
        if not self.is_opt:
            qk = qkv[:, : heads + kv_heads]
            torch.addcmul(qk * self.cos, qk.roll(qk.shape[-1] // 2, -1), self.sin, out=qk)
        cache[:, :, :, -1] = torch.unflatten(qkv[:, heads:], 1, (2, kv_heads)).transpose(0, 1)
        queries = torch.unflatten(qkv[:, :heads], 1, (kv_heads, -1))  # a group reads its keys once
        return functional.scaled_dot_product_attention(queries, cache[0], cache[1]).flatten(1)

    def opt_features(self, x: Tensor) -> Tensor:
        body = self.body
        x = (body.project_in(x) if body.project_in else x) + body.embed_positions.weight[0]
        for number, layer in enumerate(body.layers):
            first, second = layer.self_attn_layer_norm, layer.final_layer_norm
            if layer.do_layer_norm_before:
                x = x + layer.self_attn.out_proj(self.attend(first(x), number))
                x = x + layer.fc2(layer.fc1(second(x)).relu_())
            else:
                x = first(x + layer.self_attn.out_proj(self.attend(x, number)))
                x = second(x + layer.fc2(layer.fc1(x).relu_()))
        x = body.final_layer_norm(x) if body.final_layer_norm else x
        features: Tensor = body.project_out(x) if body.project_out else x
        return features

    def qwen_features(self, x: Tensor) -> Tensor:
        def norm(x: Tensor, module: Any) -> Tensor:
            return functional.rms_norm(x, x.shape[-1:], module.weight, module.variance_epsilon)

        for number, layer in enumerate(self.body.layers):
            attended = self.attend(norm(x, layer.input_layernorm), number)
            x = x.addmm_(attended, layer.self_attn.o_proj.weight.T)
            both = functional.linear(norm(x, layer.post_attention_layernorm), *self.up[number])
            gate, up = both.chunk(2, -1)
            x = x.addmm_(functional.silu(gate).mul_(up), layer.mlp.down_proj.weight.T)
        return norm(x, self.body.norm)

    def step(self) -> None:
        x = self.body.embed_tokens(self.tokens)
        logits = self.model.lm_head(self.opt_features(x) if self.is_opt else self.qwen_features(x))
        chances = logits.softmax(-1, dtype=torch.float32)
        self.tokens.copy_(chances.div_(torch.empty_like(chances).exponential_()).argmax(-1))

    def generate(self, prompts: Tensor) -> Tensor:
        tokens = [prompts]
        for _ in range(self.new_tokens):
            self.graph.replay()
            tokens.append(self.tokens[:, None].clone())
        return torch.cat(tokens, 1)
