"""E2B's protocol, as one more front on the operations. All of it ends on the host."""
