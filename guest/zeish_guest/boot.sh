#!/busybox sh
# /init of the initramfs: lays the writable disk over the image, and hands over to zeish_guest.init.
set -e
b=/busybox
$b mount -t devtmpfs dev /dev
$b mount -t proc proc /proc
exec </dev/null >/dev/console 2>&1
for module in /modules/*; do $b insmod "$module" || true; done

$b mount -t squashfs -o ro /dev/vda /image
$b mount -t ext4 -o noatime,noinit_itable,discard /dev/vdb /disk
top=/disk
if $b grep -q zeish.rescue /proc/cmdline; then
    # The disk may be wrecked, so nothing runs from it.
    top=/spare
    $b mkdir $top
    $b mount -t tmpfs spare $top
fi
$b mkdir -p $top/upper $top/work
$b mount -t overlay -o lowerdir=/image,upperdir=$top/upper,workdir=$top/work,redirect_dir=on root /root

cd /root
$b mkdir -p proc sys dev run
$b mount --move /proc proc
$b mount -t sysfs sys sys
$b mount -t cgroup2 -o favordynmods cgroup sys/fs/cgroup
$b mount -t tmpfs -o mode=755 run run
$b mkdir -p run/zeish/disk run/lock /dev/pts /dev/shm /dev/mqueue
$b mount -t devpts -o gid=5,mode=620,ptmxmode=666 pts /dev/pts
$b mount -t tmpfs shm /dev/shm
$b mount -t mqueue mqueue /dev/mqueue
$b cp -a /lib /busybox run/zeish/
$b mount --move /disk run/zeish/disk
$b mount --move /dev dev
exec $b switch_root /root "$($b cat /python)" -c \
    'import sys; sys.path[0] = "/run/zeish/lib"; from zeish_guest.init import main; main()'
