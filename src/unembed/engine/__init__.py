"""The engine, which owns a model's forward passes and KV cache. It sees token ids, and never text or settings."""
