"""Helpers that know nothing of quantization: text files, progress bars, tables, charts and import hooks."""
