"""The host's package indexes. Guests and builds use them, and never learn a login or a token."""
