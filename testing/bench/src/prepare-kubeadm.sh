# Runs in a fresh host before the clock starts: the runtime is up, the images that the arguments name are unpacked, and the
# pod network is set. All of it outlasts a reboot.
mkdir -p /opt/cni/bin /etc/cni/net.d /etc/containerd
ln -s /kit/bin/* /usr/local/bin/
ln -s /kit/cni/* /opt/cni/bin/

subnet=10.244.$(($(uname -n | tr -d n) - 1)).0/24
cat >/etc/cni/net.d/10-bridge.conflist <<END
{
  "cniVersion": "1.0.0",
  "name": "bridge",
  "plugins": [{"type": "bridge", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "$subnet"}}]
}
END
cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
restrict_oom_score_adj = true
sandbox_image = "$(cat /kit/pause-image)"
END
cat >/etc/systemd/system/containerd.service <<'END'
[Service]
Type=notify
Delegate=yes
ExecStartPre=/bin/sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
ExecStart=/usr/local/bin/containerd
[Install]
WantedBy=multi-user.target
END
cat >/etc/systemd/system/kubelet.service <<'END'
[Unit]
After=containerd.service
[Service]
Restart=always
EnvironmentFile=/var/lib/kubelet/kubeadm-flags.env
ExecStart=/usr/local/bin/kubelet --config=/var/lib/kubelet/config.yaml \
  --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig=/etc/kubernetes/kubelet.conf \
  $KUBELET_KUBEADM_ARGS
[Install]
WantedBy=multi-user.target
END
systemctl enable containerd kubelet
systemctl start containerd
for image; do
  ctr --namespace k8s.io images import "/kit/images/$image.tar"
done
