"""Users and owners for steps under bubblewrap, whose namespace holds only one user.

A tracer keeps the ids of each thread and the owner of each inode, and answers the system calls that set or show
them. It works below libc, so static programs see the same. It runs with the standard library alone.
"""
