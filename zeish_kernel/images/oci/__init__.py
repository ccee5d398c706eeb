"""OCI and Docker images as bases."""
