"""The runners that call the model's own forward pass, for models that have no `ModelSpec`."""
