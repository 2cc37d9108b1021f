def why_not(model):
    return "PLACEHOLDER"
