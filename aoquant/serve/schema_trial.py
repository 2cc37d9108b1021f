"""A grammar's trial, which is run as a program of its own, and imports only llguidance.

A small schema can keep llguidance busy for minutes, or overflow its stack, and neither can be stopped within a
process. This reads a Lark grammar from stdin, compiles it, follows it for a while, and prints any error.
"""

import random
import signal
import sys
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

SECONDS = 1.0  # of CPU time
_STACK_BYTES = 1 << 21  # a quarter of what the server's threads usually have
_STEPS = 400
_MOVING_ON = b'",:{['  # these lead to a schema's later parts


def _try(lark: str) -> None:
    matcher = LLMatcher(LLTokenizer("byte"), lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
    mask, rng = matcher.compute_logit_bias(), random.Random(0)
    print(matcher.get_error())
    for _ in range(_STEPS):
        allowed = [byte for byte in range(128) if mask[byte]]
        if matcher.is_stopped() or not allowed:
            return
        likely = [byte for byte in allowed if byte in _MOVING_ON and rng.random() < 0.5]
        matcher.consume_token(rng.choice(likely or allowed))
        mask = matcher.compute_logit_bias()
        if matcher.is_error():  # it took only bytes that were allowed, so it has met one of llguidance's limits
            print(matcher.get_error())
            return


if __name__ == "__main__":
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_PROF, SECONDS)  # its signal ends the process
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_try, args=[sys.stdin.read()]).start()
