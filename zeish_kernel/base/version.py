"""This code's version. The installed package's metadata may be another's, as after an upgrade under a process."""

VERSION = "0.2.0"
