"""The core: a Jupyter kernel that outlives its machines. The relay, the SDK and the server are its fronts."""
