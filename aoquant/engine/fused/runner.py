class FusedRunner: ...  # PLACEHOLDER
