"""`aoquant serve`: OpenAI's HTTP API over one model.

A request goes from `app` through `bodies` to a `Worker`, which is `generation` or `embedding`, and back through
`answer` and `replies`. The model runs on the thread that loaded it, and `server` runs HTTP on another.
"""
