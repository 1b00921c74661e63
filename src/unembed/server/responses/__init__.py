"""OpenAI's Responses API, in which a conversation is a list of items: messages, reasoning, calls and their results."""
