# Makes a bootable disk of the Debian in the folder $1, and puts it into the folder $2 with its kernel.
set -eu
cd "$1"
rm -f etc/apt/apt.conf.d/99mmdebstrap
echo stock >etc/hostname
echo '127.0.0.1 localhost stock' >etc/hosts
echo 'nameserver 10.0.2.3' >etc/resolv.conf
printf '%s\n' '/dev/vda / ext4 defaults 0 1' '/swap none swap sw 0 0' >etc/fstab
head -c 256M /dev/urandom >swap
chmod 600 swap
mkswap -q swap
printf '%s\n' '[Match]' 'Name=en* eth0' '[Network]' 'Address=10.0.2.15/24' 'Gateway=10.0.2.2' >etc/systemd/network/lan.network

# Each line from the port is a script in Base64. Each answer is its status, and its output in Base64.
cat >usr/local/sbin/obey <<'END'
#!/bin/sh
exec 3<>/dev/virtio-ports/commands
echo ready >&3
while read -r script <&3; do
  bash -e -o pipefail -c "$(echo "$script" | base64 -d)" >/run/obey.out 2>&1 </dev/null 3<&-
  echo "$? $(base64 -w0 </run/obey.out)" >&3
done
END
chmod +x usr/local/sbin/obey
cat >etc/systemd/system/obey.service <<'END'
[Unit]
Wants=dev-virtio\x2dports-commands.device
After=dev-virtio\x2dports-commands.device
[Service]
User=root
WorkingDirectory=/root
ExecStart=/usr/local/sbin/obey
[Install]
WantedBy=multi-user.target
END
systemctl --quiet --root . enable obey systemd-networkd

if [ -d etc/selinux/default ]; then
  # Debian's own boot is not under test, so the policy is enforced from just before the agent and the scripts start.
  printf '%s\n' SELINUX=permissive SELINUXTYPE=default >etc/selinux/config
  cat >etc/systemd/system/enforce.service <<'END'
[Unit]
Wants=network-online.target
After=network-online.target
Before=evenkeel.service obey.service
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/usr/sbin/setenforce 1
[Install]
WantedBy=multi-user.target
END
  systemctl --quiet --root . enable enforce
  rm -f .autorelabel
  # setfiles reaches each file through /proc.
  unshare --mount --pid --fork --root . --mount-proc \
    /sbin/setfiles -m -F -e /proc /etc/selinux/default/contexts/files/file_contexts /
fi

cat boot/vmlinuz-* >"$2/vmlinuz"
cat boot/initrd.img-* >"$2/initrd.img"
mkfs.ext4 -q -d . "$2/disk" 16G
