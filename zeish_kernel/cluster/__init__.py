"""Forks on a Ray cluster.

    runner, kept --pipe-- gateway: fleet, dispatch --Ray-- node_agent, worker, cleanup
    (a kernel's process)  (Ray's driver)                   (each node)

Only the gateway and the nodes import Ray. What they pickle is our own records: a guest's values are bytes.
"""
