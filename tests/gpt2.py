"""Attention's inputs in one layer of GPT-2 on ordinary text, and the gradient that its loss sends back.

`python -m tests.gpt2 FILE.npz` saves them. With FA_NUMBA_GPT2=FILE.npz the tests need neither PyTorch nor a network.
"""

import sys

import numpy as np

MODEL, LAYER = "openai-community/gpt2", 4
TEXT = (  # Abraham Lincoln, 1863
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty, "
    "and dedicated to the proposition that all men are created equal. Now we are engaged in a great civil war, testing "
    "whether that nation, or any nation so conceived and so dedicated, can long endure. We are met on a great "
    "battle-field of that war. We have come to dedicate a portion of that field, as a final resting place for those "
    "who here gave their lives that that nation might live. It is altogether fitting and proper that we should do "
    "this. But, in a larger sense, we can not dedicate, we can not consecrate, we can not hallow this ground. The "
    "brave men, living and dead, who struggled here, have consecrated it, far above our poor power to add or detract. "
    "The world will little note, nor long remember what we say here, but it can never forget what they did here. It is "
    "for us the living, rather, to be dedicated here to the unfinished work which they who fought here have thus far "
    "so nobly advanced. It is rather for us to be here dedicated to the great task remaining before us."
)


def activations():
    """q, k, v, dout and the model's own out, as float32 with the axes (1, tokens, heads, 64)."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager").eval()
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    attention, seen = model.transformer.h[LAYER].attn, {}
    attention.c_attn.register_forward_hook(lambda module, inputs, output: seen.update(qkv=output))
    attention.c_proj.register_forward_pre_hook(lambda module, inputs: seen.update(out=inputs[0]))
    loss = model(tokens, labels=tokens).loss * tokens.numel()  # summed, so that float16 holds the gradient
    seen["out"].retain_grad()
    loss.backward()
    tensors = (*seen["qkv"].chunk(3, -1), seen["out"].grad, seen["out"])
    arrays = (tensor.detach().numpy().reshape(*tokens.shape, model.config.n_head, -1) for tensor in tensors)
    return dict(zip(("q", "k", "v", "dout", "out"), arrays, strict=True))


if __name__ == "__main__":
    np.savez_compressed(sys.argv[1], **activations())
