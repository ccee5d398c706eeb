"""What runs inside the ipykernel process: the magics, and the agent that sandboxd calls."""
