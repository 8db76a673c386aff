"""Saves transformers' greedy float32 answer: generate_oracle.py FOLDER PROMPT TOKENS OUT.npz."""

import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, prompt, max_tokens, path = sys.argv[1:]
chat = AutoTokenizer.from_pretrained(folder).apply_chat_template(
    [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
)
answer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).generate(
    **chat,
    do_sample=False,
    max_new_tokens=int(max_tokens),
    output_logits=True,
    return_dict_in_generate=True,
)
prompt_tokens = chat["input_ids"][0].numpy()
np.savez(
    path,
    prompt=prompt_tokens,
    tokens=answer.sequences[0, len(prompt_tokens) :].numpy(),
    logits=torch.cat(answer.logits).numpy(),
)
