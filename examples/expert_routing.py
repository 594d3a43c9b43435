"""A mixture of experts: route bfloat16 tokens, then combine them with float32 gates and one rounding."""

import torch

import keyfold as kf

TOKENS, EXPERTS, CHOICES, WIDTH = 256, 8, 2, 64

torch.manual_seed(0)
tokens = torch.randn(TOKENS, WIDTH).bfloat16()
experts = torch.randn(EXPERTS, WIDTH).bfloat16()  # here an expert only scales each feature
gates, chosen = torch.randn(TOKENS, EXPERTS).softmax(1).topk(CHOICES)

routes = kf.group(chosen.flatten(), EXPERTS)
token_of_slot, loads = routes.pos // CHOICES, routes.offsets.diff().tolist()
batches = kf.take(tokens, token_of_slot).split(loads)
results = torch.cat([batch * expert for batch, expert in zip(batches, experts, strict=True)])
weights = gates.flatten()[routes.pos]
out = kf.aggregate(results, token_of_slot, size=TOKENS, weights=weights, dtype=torch.bfloat16)

exact = ((tokens[:, None] * experts[chosen]).double() * gates[..., None]).sum(1)
assert out.dtype == torch.bfloat16
torch.testing.assert_close(out.double(), exact, rtol=2**-8, atol=1e-5)  # half a unit in the last place
print(f"tokens for each expert: {loads}")
