"""sandboxd's services. It imports every module here, and each registers its own."""
