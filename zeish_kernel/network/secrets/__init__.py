"""Opens a guest's connections to the hosts of its secrets, and puts the values in on their way out."""
