"""vLLM's own OpenAI server, with every reply watched."""
