"""The sources of drafts for `speculation`: prompt lookup, an assistant model, and a checkpoint's own MTP layer."""
