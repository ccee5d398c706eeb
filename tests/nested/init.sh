#!/busybox sh
# The nested host's first process. It builds an ordinary small Linux host and hands over to agent.py.
set -e
/busybox mkdir -p /bin /dev /proc /lower /upper /new
/busybox mount -t proc proc /proc
/busybox --install -s /bin
export PATH=/bin
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod "$module"; done

mount -t squashfs -o ro /dev/vda /lower
mount -t tmpfs -o mode=755 upper /upper
mkdir /upper/files /upper/work
mount -t overlay -o lowerdir=/lower,upperdir=/upper/files,workdir=/upper/work root /new
cd /new
mkdir -p dev proc sys run disk tmp var/tmp
chmod 1777 tmp var/tmp
ln -s /proc/self/mounts etc/mtab
cp /agent.py agent.py
mount --move /dev dev
mount --move /proc proc
mount -t sysfs sys sys
mount -t cgroup2 cgroup sys/fs/cgroup
mkdir dev/shm dev/pts
mount -t tmpfs shm dev/shm
mount -t devpts pts dev/pts
ln -s /proc/self/fd dev/fd
mount -t ext4 -o noatime,noinit_itable dev/vdb disk
mkdir -p disk/home disk/tester disk/tmp
chown -R 1000:1000 disk

for module in kvm-amd tun nf_tables; do chroot . /usr/bin/modprobe "$module"; done
if [ "$(head -c 4 dev/vdc)" = XFSB ]; then
    mkdir reflink
    chroot . /usr/bin/modprobe xfs
    mount -t xfs dev/vdc reflink
    chown 1000:1000 reflink
fi
chown 0:36 dev/kvm
chown 0:37 dev/fuse
chown 0:38 dev/net/tun
chmod 660 dev/kvm dev/fuse dev/net/tun
hostname nested
ip link set lo up

# A mere chroot would forbid user namespaces.
exec switch_root /new "$(cat /python)" -I /agent.py
