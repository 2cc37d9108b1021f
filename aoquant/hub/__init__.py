"""A model's files: finding, fetching, reading and replacing them, and its config and tokenizer."""
