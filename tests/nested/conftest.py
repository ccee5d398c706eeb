import os

# These need KVM, so they run only as part of an inner run.
collect_ignore = ["inside"] if os.environ["ZEISH_VMM"] == "qemu" else []
