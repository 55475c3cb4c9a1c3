#!/bin/sh
# Run by mmdebstrap inside the new root. The arguments are the InfiniBand tools, then "--", then the packages
# that provisioning will ask for. A guest has no way out, so these are kept in a repository on its own disk.
set -eu
chmod 755 /usr/local/lib/vm-lab/* /usr/local/bin/ibtwin
while [ "$1" != -- ]; do
    echo "$1" >>/usr/local/lib/vm-lab/tools
    shift
done
shift

mkdir -p /srv/packages/partial /opt/python
apt-get install --yes --download-only --no-install-recommends -o Dir::Cache::archives=/srv/packages "$@"
(cd /srv/packages && apt-ftparchive packages . >Packages)
rm -f /etc/apt/sources.list.d/* /etc/hostname /etc/resolv.conf
echo 'deb [trusted=yes] file:/srv/packages ./' >/etc/apt/sources.list

echo '/dev/vdb /opt/python ext4 ro 0 0' >/etc/fstab
echo '127.0.0.1 localhost' >/etc/hosts
for number in $(seq 8); do
    echo "10.0.0.$number node$number"
    echo "::ffff:10.0.0.$number node$number-mapped" # PyTorch looks its peers up by this address.
done >>/etc/hosts

useradd --create-home --shell /bin/bash --password '*' lab
echo 'lab ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/lab
install -d -o lab -g lab -m 700 /home/lab/.ssh
install -o lab -g lab -m 600 /root/key.pub /home/lab/.ssh/authorized_keys

systemctl enable vm-lab.service
systemctl mask apt-daily.timer apt-daily-upgrade.timer e2scrub_all.timer e2scrub_reap.service getty-static.service
