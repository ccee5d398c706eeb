"""The host's side of the JupyterLab extension, and of all else that a notebook's client asks of the host itself."""
