"""Speculative decoding: a drafter guesses a request's next tokens, and one step of the model verifies them all."""
