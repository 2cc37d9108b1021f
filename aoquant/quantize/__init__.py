"""`apply_quant`: selecting weights, checking them, rounding or calibrating them, and the report."""
