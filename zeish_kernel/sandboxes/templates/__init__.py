"""A tenant's templates: sandboxes that were built step by step, and saved under a name."""
