#!/bin/bash
# A one-node Kubernetes cluster, with moto beside it. It ends when any of its parts does.
set -euo pipefail

address=$(hostname -i)
mkdir -p /var/log/node /run/node/hosts
cd /run/node

# The container has namespaces of its own for cgroups and the network, so these mounts open only
# what belongs to it. The rest of /proc/sys stays read-only.
mount --make-rshared /
grep -E '^\S+ /sys/fs/cgroup\S* cgroup2? ' /proc/mounts | while read -r _ folder _; do
    mount -o remount,bind,rw "$folder"
done
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,rw /proc/sys/net
if [[ -f /sys/fs/cgroup/cgroup.controllers ]]; then
    # With cgroup v2, a group that has children may hold no process.
    mkdir /sys/fs/cgroup/node
    while read -r pid; do
        echo "$pid" >/sys/fs/cgroup/node/cgroup.procs || true
    done <<<"$(</sys/fs/cgroup/cgroup.procs)"
    sed -E 's/(\S+)/+\1/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
fi

# The kubelet insists on these settings, which are the whole machine's. It is shown copies.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    copy=$(mktemp)
    echo "${setting#*=}" >"$copy"
    mount --bind "$copy" "/proc/sys/${setting%=*}"
done
ln -sf /dev/null /dev/kmsg

ip route del default 2>/dev/null || true
ip route add 10.96.0.0/16 dev eth0
echo 1 >/proc/sys/net/ipv4/ip_forward

start() {
    local name=$1
    shift
    {
        "$@" >"/var/log/node/$name.log" 2>&1 || true
        echo "$name ended:"
        tail -n 20 "/var/log/node/$name.log"
        kill -TERM $$
    } &
}
trap 'exit 1' TERM

openssl genrsa -out accounts.key 2048
# With this the API server reaches the kubelet, for `kubectl exec` and logs.
openssl req -x509 -key accounts.key -subj /O=system:masters/CN=api-server -out kubelet-client.crt
token=$(openssl rand -hex 16)
echo "$token,admin,admin,system:masters" >tokens.csv

start containerd containerd --config /etc/node/containerd.toml
start etcd etcd --data-dir etcd \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
    --listen-peer-urls http://127.0.0.1:2380 --initial-advertise-peer-urls http://127.0.0.1:2380 \
    --initial-cluster default=http://127.0.0.1:2380
until etcdctl endpoint health >/dev/null 2>&1; do sleep 0.2; done
start kube-apiserver kube-apiserver --etcd-servers http://127.0.0.1:2379 \
    --advertise-address "$address" --cert-dir certs --service-cluster-ip-range 10.96.0.0/16 \
    --kubelet-client-certificate kubelet-client.crt --kubelet-client-key accounts.key \
    --token-auth-file tokens.csv --authorization-mode RBAC \
    --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
    --service-account-issuer https://kubernetes.default.svc
start dnsmasq dnsmasq --keep-in-foreground --log-facility=- --user=root --group=root --pid-file= \
    --no-resolv --no-hosts --hostsdir=/run/node/hosts --local=/#/ \
    --listen-address="$address" --bind-interfaces
start moto moto_server --host "$address" --port 5000

cat >kubeconfig <<YAML
apiVersion: v1
kind: Config
current-context: node
clusters: [{name: node, cluster: {server: "https://$address:6443", certificate-authority: certs/apiserver.crt}}]
users: [{name: admin, user: {token: "$token"}}]
contexts: [{name: node, context: {cluster: node, user: admin}}]
YAML
until kubectl --kubeconfig kubeconfig get --raw /readyz >/dev/null 2>&1; do sleep 0.5; done

start kube-controller-manager kube-controller-manager --kubeconfig kubeconfig --secure-port 0 \
    --leader-elect=false --root-ca-file certs/apiserver.crt \
    --service-account-private-key-file accounts.key
start kube-scheduler kube-scheduler --kubeconfig kubeconfig --secure-port 0 --leader-elect=false
start kube-proxy kube-proxy --config /etc/node/kube-proxy.yaml
start kubelet kubelet --config /etc/node/kubelet.yaml --kubeconfig kubeconfig \
    --node-ip "$address" --cluster-dns "$address"

kubectl --kubeconfig kubeconfig config view --flatten >portable
mv portable ready.kubeconfig
wait
