"""The guest's copy of the workspace: what it was given, what is still to come, and what has changed."""
