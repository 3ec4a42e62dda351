"""What users call. It checks their arguments, and leaves the work to the layers below."""
