"""The core: a session, which holds a machine, its timeline, its workspace and its code contexts."""
