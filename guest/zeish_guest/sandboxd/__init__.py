"""sandboxd: the guest's end of the link. It is its own process, so a busy or dead kernel leaves it running."""
