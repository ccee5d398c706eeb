"""Images and the guest's Linux. This file imports nothing: every kernel start passes through it."""
