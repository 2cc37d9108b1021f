"""`QuantTensor`, its operations, and the modules that hold one."""
