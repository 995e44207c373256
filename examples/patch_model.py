"""Generate text from a transformers model that runs on opforge."""

import torch
from transformers import pipeline

import opforge

chat = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.bfloat16)
print(opforge.patch(chat.model))

question = [{"role": "user", "content": "What is the capital of France?"}]
print(chat(question, max_new_tokens=24, do_sample=False)[0]["generated_text"][-1])
