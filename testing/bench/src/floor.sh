# Starts each program as soon as the one before can serve it. No real cluster should be made like this: the components
# share one administrator's credentials, and nothing is supervised, audited, encrypted or checked.
cd /etc/kubernetes/pki
export KUBECONFIG=/etc/kubernetes/super-admin.conf
launch() { "$@" >"/var/log/$1.log" 2>&1 & }
api() { curl -fs -o /dev/null --cacert ca.crt --cert /root/admin.pem "https://10.77.0.1:6443$1"; }

etcd=https://127.0.0.1:2379
launch etcd --data-dir=/var/lib/etcd --listen-client-urls=$etcd --advertise-client-urls=$etcd \
  --client-cert-auth --trusted-ca-file=etcd/ca.crt --cert-file=etcd/server.crt --key-file=etcd/server.key
until grep -qs 'ready to serve client' /var/log/etcd.log; do sleep 0.02; done

launch kube-apiserver --advertise-address=10.77.0.1 --service-cluster-ip-range=10.96.0.0/12 --authorization-mode=RBAC,Node \
  --etcd-servers=$etcd --etcd-cafile=etcd/ca.crt --etcd-certfile=apiserver-etcd-client.crt --etcd-keyfile=apiserver-etcd-client.key \
  --client-ca-file=ca.crt --tls-cert-file=apiserver.crt --tls-private-key-file=apiserver.key \
  --service-account-issuer=https://kubernetes.default.svc --service-account-key-file=sa.pub --service-account-signing-key-file=sa.key
sed -n '/^apiVersion: kubelet/,/^---/p' /kit/kubeadm.yaml | grep -v '^---' >../kubelet.yaml
until api /readyz; do sleep 0.1; done

launch kubelet --kubeconfig=$KUBECONFIG --config=/etc/kubernetes/kubelet.yaml
launch kube-scheduler --kubeconfig=$KUBECONFIG
launch kube-controller-manager --kubeconfig=$KUBECONFIG --root-ca-file=ca.crt --service-account-private-key-file=sa.key \
  --kube-api-qps=100 --kube-api-burst=200
kubectl create --validate=false --namespace=default --filename=- <<END
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: ServiceAccount
    metadata: {name: coredns}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: coredns}
    subjects: [{kind: ServiceAccount, namespace: default, name: coredns}]
    roleRef: {kind: ClusterRole, name: cluster-admin}
  - apiVersion: v1
    kind: Service
    metadata: {name: coredns}
    spec:
      clusterIP: 10.96.0.10
      ports: [{protocol: UDP, port: 53}]
      selector: {app: coredns}
  - apiVersion: v1
    kind: Pod
    metadata: {name: coredns, labels: {app: coredns}}
    spec:
      serviceAccountName: coredns
      dnsPolicy: Default
      tolerations: [{operator: Exists}]
      containers: [{name: coredns, image: "$(cat /kit/coredns-image)"}]
END
until api /api/v1/nodes/n1; do sleep 0.1; done
launch kube-proxy --kubeconfig=$KUBECONFIG --cluster-cidr=10.244.0.0/16 --proxy-mode=nftables --iptables-min-sync-period=200ms \
  --oom-score-adj=0 --conntrack-max-per-core=0
wait
