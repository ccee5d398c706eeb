"""The guest's end of the workspace. The host's end uses `tree`, `content` and `sqlite` too, on any system."""
