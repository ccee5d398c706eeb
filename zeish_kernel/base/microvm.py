"""QEMU's machine type and its CPU on KVM, for kernels and for image builds alike."""

# Most systems' default firmware is SeaBIOS. It keeps the ACPI tables in the last page of memory, where QEMU then
# loads the end of the initramfs, so Linux hangs at its boot with some sizes of that file. qboot keeps them elsewhere.
MACHINE = "microvm,pit=on,rtc=on,firmware=qboot.rom"
# Virtualization would open KVM's nested code to the guest. KVM would also pin some of its pages, whose writes
# the host's page tables don't record.
KVM_CPU = "host,-vmx,-svm"
