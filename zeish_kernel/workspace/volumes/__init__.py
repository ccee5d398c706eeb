"""Volumes: trees that outlive machines, which any number of them keep in step with, as with a project."""
