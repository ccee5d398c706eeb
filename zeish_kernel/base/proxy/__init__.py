"""The HTTP proxy that guests and image builds reach the network through. Each user gives it a `Router`."""
