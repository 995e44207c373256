"""Teach a model to answer briefly, with group-relative advantages as in GRPO: opforge samples,
transformers takes the optimiser's step, and the new weights go back in place."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import opforge

MODEL, GROUP, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 2
QUESTIONS = ["What is the capital of France?", "What colour is a lemon?"]

llm = opforge.LLM(MODEL, dtype="float32", batch_invariant=True)
policy: torch.nn.Module = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
optimiser = torch.optim.Adam(policy.to(llm.device).parameters(), lr=1e-5)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
prompts: Any = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

for step in range(STEPS):
    rollouts = llm.generate(
        prompts, samples=GROUP, max_new_tokens=24, temperature=1.0, top_k=0, logprobs=0, seed=step
    )
    episodes = [prompts[r.prompt_index] + r.token_ids for r in rollouts]
    rescored = llm.generate(episodes, max_new_tokens=0, prompt_logprobs=0)
    rewards = -torch.tensor([len(r.token_ids) for r in rollouts]).float().view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)

    gaps = torch.zeros(2)
    for rollout, again, episode, advantage in zip(
        rollouts, rescored, episodes, advantages.flatten(), strict=True
    ):
        ids, new = torch.tensor(episode, device=llm.device), len(rollout.token_ids)
        logits = policy(ids[None, :-1], logits_to_keep=new).logits[0]
        logprobs = logits.log_softmax(-1).gather(1, ids[-new:, None])[:, 0].cpu()
        sampled = torch.tensor(rollout.logprobs)
        (-advantage * (logprobs - sampled).exp().mean() / len(rollouts)).backward()
        others = torch.stack(
            [torch.tensor((again.prompt_logprobs or [])[-new:]), logprobs.detach()]
        )
        gaps = gaps.maximum((others - sampled).abs().amax(1))
    optimiser.step()
    optimiser.zero_grad()
    llm.update_weights(policy.named_parameters())
    print(f"Step {step}: mean length {-rewards.mean():.1f}. Sampled log probabilities are within")
    print(f"{gaps[0]:.1e} of opforge's rescored ones, and within {gaps[1]:.1e} of transformers'.")
