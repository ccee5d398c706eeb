"""Turning a recipe into an image, with every step confined."""
