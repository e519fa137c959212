# The least that carries pod traffic between the hosts nOWN and nPEER. It adds no firewall rule.
# The namespace `pod` gets the address 10.200.OWN.2. The VNI is not the overlay's, so it fits on a node too.
own=$1 peer=$2 mtu=$3
echo 1 >/proc/sys/net/ipv4/ip_forward
ip -batch - <<END
link add overlay address 02:00:00:00:00:0$own mtu $mtu type vxlan id 2 dev eth0 local 10.77.0.$own dstport 8472 nolearning
address add 10.200.$own.0/32 dev overlay
link set overlay up
neighbour add 10.200.$peer.0 lladdr 02:00:00:00:00:0$peer dev overlay nud permanent
route add 10.200.$peer.0/24 via 10.200.$peer.0 dev overlay onlink
link add pods mtu $mtu up type bridge
address add 10.200.$own.1/24 dev pods
netns add pod
link add cable mtu $mtu master pods up type veth peer name eth0 mtu $mtu netns pod
END
bridge fdb add "02:00:00:00:00:0$peer" dev overlay dst "10.77.0.$peer" self permanent
ip -netns pod -batch - <<END
address add 10.200.$own.2/24 dev eth0
link set eth0 up
route add default via 10.200.$own.1
END
