"""`aoquant serve`: OpenAI's HTTP API over one model.

    app ─▶ bodies ─▶ intake ─────────▶ generation ─▶ answer ──────▶ replies, responses
                     ├ conversation    the engine    ├ text
                     ├ grammars                      ├ parsing
                     └ images                        └ logprobs

An embedding model has `embedding` in place of all between `bodies` and `replies`. The model runs on the thread that
loaded it, and `server` runs HTTP on another.
"""
