"""What a snapshot holds, read in a throw-away clone, and how two differ."""
