"""The Jupyter front: the provisioner and the relay."""
