"""The gated delta rule: a recurrent mixer with a state of fixed size."""
