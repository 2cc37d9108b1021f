"""PEFT's private names."""

ACTIVATE_LORA = "_activate_lora"  # of ParamWrapper: the context in which a parameter has its adapters added
