"""A machine's ways out, and the policy that the host holds them to."""
