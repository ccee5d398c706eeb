"""QEMU's machine type, for kernels and for image builds alike."""

# Most systems' default firmware is SeaBIOS. It keeps the ACPI tables in the last page of memory, where QEMU then
# loads the end of the initramfs, so Linux hangs at its boot with some sizes of that file. qboot keeps them elsewhere.
MACHINE = "microvm,pit=on,rtc=on,firmware=qboot.rom"
