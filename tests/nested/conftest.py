import os

# These need a working Firecracker, so they run only as part of the inner run.
collect_ignore = [] if os.environ.get("ZEISH_VMM") == "firecracker" else ["inside"]
