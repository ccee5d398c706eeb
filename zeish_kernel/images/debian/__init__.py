"""Debian's archive, read without apt."""
