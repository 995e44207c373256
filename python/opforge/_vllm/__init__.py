"""opforge's models inside vLLM; see docs/vllm.md."""
