"""What the host asks of a throw-away clone, to learn what a snapshot holds.

The host sends each module's source, since the snapshot may be of any version. So they import nothing
from each other, and of this package only what every release has. Each has `answer(shell, args)`.
"""
