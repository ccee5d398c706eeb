"""A Dockerfile as the base of an image."""
