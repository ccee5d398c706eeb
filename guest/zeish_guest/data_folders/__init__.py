"""The host's data folders, as read-only FUSE filesystems whose bytes are fetched as they are read."""
