"""The names by which a VMM finds its files and its tap.

It runs in its machine's folder, which it may write to. The names are relative, so a saved machine loads in any folder.
"""

IMAGE = "shared/image"
MEMORY = "shared/memory"
KERNEL = "shared/vmlinux"
INITRAMFS = "shared/initramfs"
TAP = "tap0"
