#!/bin/busybox sh
# shellcheck shell=dash
# The lab's first process. Any failure here panics the kernel, which the outside reports.
set -e
/bin/busybox mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
for module in /modules/*; do
    [ ! -e "$module" ] || insmod "$module"
done
[ ! -e /idle_vms ] || /idle_vms

# Sets SYSTEM, KERNEL_ROOT and the folders to share ("$@").
# shellcheck source=/dev/null
. /lab/settings

mkdir /outer /new
mount -t virtiofs -o noatime outer /outer
if [ "$SYSTEM" = / ]; then
    mount --move /outer /new
else
    # Programs come from a root of the lab's architecture, and everything else from outside.
    mount -t tmpfs -o mode=755 root /new
    cd /new
    mkdir dev etc proc run sys usr
    ln -s usr/bin usr/lib usr/sbin .
    mount --bind "/outer$SYSTEM/usr" usr
    mount --bind "/outer$SYSTEM/etc" etc
    for folder; do
        mkdir -p "/new$folder"
        mount --bind "/outer$folder" "/new$folder"
    done
fi

mount -t tmpfs -o mode=755,size=90% run /new/run
mkdir -m 1777 /new/run/tmp /dev/shm /dev/pts
mkdir /dev/net
cp -a /lab /new/run/lab
mount -t tmpfs -o size=90% shm /dev/shm
mount -t devpts -o ptmxmode=666 devpts /dev/pts
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t debugfs debugfs /sys/kernel/debug
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
# Opening one of these loads its module.
[ -e /dev/net/tun ] || mknod -m 666 /dev/net/tun c 10 200
[ -e /dev/loop-control ] || mknod /dev/loop-control c 10 237
ip link set lo up
hostname lab

ln -s "$KERNEL_ROOT" /new/run/lab/kernel
echo /run/lab/bin/modprobe >/proc/sys/kernel/modprobe

# The ports appear a moment after their driver.
until [ "$(cat /sys/class/virtio-ports/*/name 2>/dev/null | wc -l)" = 2 ]; do
    sleep 0.01
done
ln -s /dev/vport*p1 /new/run/lab/input
ln -s /dev/vport*p2 /new/run/lab/output

mount --move /dev /new/dev
mount --move /sys /new/sys
mount -t proc proc /new/proc
exec switch_root /new /bin/sh /run/lab/command
