"""Offline generation from a checkpoint, for several prompts at once."""

import opforge

llm = opforge.LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
questions = [f"What is the capital of {country}?" for country in ("France", "Italy")]
for result in llm.generate(questions, max_new_tokens=20):
    print(f"{result.text} ({result.finish_reason})")
