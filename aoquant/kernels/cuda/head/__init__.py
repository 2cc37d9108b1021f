"""Screening a vocabulary with an int8 copy of the head."""
