"""Times editing tasks with and without n-gram speculation. Takes a model's name or folder."""

import sys
import time

import opforge

CODE = '''def summarise(orders):
    """Adds up the orders of each customer."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        name = order["customer"].strip().lower()
        totals[name] = totals.get(name, 0) + order["price"] * order["quantity"]
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for name, total in ranked:
        print(f"{name:<20} {total:>10.2f}")
    return ranked'''
LETTER = (
    "Dear tenants, the water will be turned of on Monday between nine and twelve, while the pipes "
    "in the basment are replaced. Please fill some bottles before then, and do not run your "
    "washing machine or dishwasher untill the work is done. The lift will also be out of use for "
    "about an hour. We are sorry for the trouble, and thank you for your patiance."
)
TASKS = {
    "rename": f"Rename totals to sums in this function.\n\n```python\n{CODE}\n```",
    "spelling": f"Correct the spelling mistakes in this text:\n\n{LETTER}",
    "no edit": "Write a short story about a lighthouse.",
}


def timed(llm: opforge.LLM, prompt: str, new_tokens: int) -> tuple[opforge.Generation, float]:
    """With the tokens per second of the best of three runs."""
    rates = []
    for _ in range(3):
        start = time.perf_counter()
        (result,) = llm.generate(prompt, max_new_tokens=new_tokens, temperature=0)
        rates.append(len(result.token_ids) / (time.perf_counter() - start))
    return result, max(rates)


def compare(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", new_tokens: int = 200) -> None:
    plain, drafting = (
        opforge.LLM(model, speculate=kind, progress=False) for kind in (None, "ngram")
    )
    for name, prompt in TASKS.items():
        (_, slow), (result, fast) = (timed(llm, prompt, new_tokens) for llm in (plain, drafting))
        print(
            f"{name}: {len(result.token_ids)} tokens, {result.accepted_tokens} of "
            f"{result.drafted_tokens} drafts accepted, {slow:,.0f} to {fast:,.0f} tokens/s"
        )


if __name__ == "__main__":
    compare(sys.argv[1]) if sys.argv[1:] else compare()
