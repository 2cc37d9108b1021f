"""diffusers' private names."""

# Keys of its configs
CLASS_NAME = "_class_name"
VERSION = "_diffusers_version"
NAME_OR_PATH = "_name_or_path"

IGNORED_ON_LOAD = "_keys_to_ignore_on_load_unexpected"  # of a model: patterns of tensors that it has no use for
