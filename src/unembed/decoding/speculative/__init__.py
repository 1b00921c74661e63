"""Speculative decoding: propose several tokens, verify them in one forward pass, and accept those that were right.

A proposal is accepted only if it is the very token that the model samples at its position, as `TextGenerator`
checks. So proposals decide how many positions a forward pass covers, and can never change a result.
"""
