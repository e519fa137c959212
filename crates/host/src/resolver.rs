//! The host's resolvers, and questions to any resolver.

use std::{
    io,
    net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket},
    path::{Path, PathBuf},
    time::Duration,
};

use evenkeel_api::inspection::DnsAnswer;
use evenkeel_config::{IpFamily, Network};
use evenkeel_plan::{
    host::resolv_conf::{MAX_NAMESERVERS, ResolvConf},
    network::dns::{Reply, question},
};

use crate::{netlink, procfs};

const OF_HOST: &str = "/etc/resolv.conf";
const PORT: u16 = 53;
/// A packet can be lost.
const TRIES: u32 = 3;

fn read(path: impl AsRef<Path>) -> ResolvConf {
    ResolvConf::parse(&procfs::text(path))
}

/// The file that pods' settings come from.
pub fn conf_for_pods(network: &Network) -> (PathBuf, ResolvConf) {
    real_conf(|conf| conf.pod_resolvers(network))
}

/// The resolvers that pods would use in a cluster of either family.
pub fn pod_resolver_candidates() -> Vec<IpAddr> {
    let mut all = Vec::new();
    for family in IpFamily::ALL {
        let of_family = |conf: &ResolvConf| {
            Vec::from_iter(conf.candidates().into_iter().filter(|found| IpFamily::of(*found) == family))
        };
        all.extend(of_family(&real_conf(of_family).1));
    }
    all
}

/// Behind a stub, one of these other files names the real resolvers.
fn real_conf(usable: impl Fn(&ResolvConf) -> Vec<IpAddr>) -> (PathBuf, ResolvConf) {
    let files = [OF_HOST, "/run/systemd/resolve/resolv.conf", "/run/NetworkManager/no-stub-resolv.conf"];
    let mut all = files.into_iter().map(|path| (PathBuf::from(path), read(path)));
    let real = all.find(|(_, conf)| !conf.has_stub() && !usable(conf).is_empty());
    real.unwrap_or_else(|| (OF_HOST.into(), read(OF_HOST)))
}

/// The resolvers that the host's own programs ask, in their order.
pub fn of_host() -> Vec<SocketAddr> {
    addresses_in(&read(OF_HOST))
}

pub fn addresses_in(conf: &ResolvConf) -> Vec<SocketAddr> {
    conf.nameservers.iter().take(MAX_NAMESERVERS).filter_map(|server| socket_address(server)).collect()
}

fn socket_address(server: &str) -> Option<SocketAddr> {
    let Some((address, scope)) = server.split_once('%') else {
        return Some(SocketAddr::new(server.parse().ok()?, PORT));
    };
    let index_of_link = || Some(netlink::interfaces().ok()?.into_iter().find(|link| link.name == scope)?.index);
    Some(SocketAddrV6::new(address.parse().ok()?, PORT, 0, scope.parse().ok().or_else(index_of_link)?).into())
}

/// Asks for the addresses of `name` in one family, with no search list. A name that DNS cannot hold has none.
pub fn ask(resolver: SocketAddr, name: &str, family: IpFamily, timeout: Duration) -> io::Result<DnsAnswer> {
    let Some(question) = question(name, family) else { return Ok(DnsAnswer::NoAddress) };
    let any = IpFamily::of(resolver.ip()).unspecified();
    // A host without IPv6 can still name such a resolver.
    let Ok(socket) = UdpSocket::bind((any, 0)).and_then(|socket| socket.connect(resolver).map(|()| socket)) else {
        return Ok(DnsAnswer::Silent);
    };
    socket.set_read_timeout(Some(timeout / TRIES))?;
    let mut reply = [0; 1500];
    for _ in 0..TRIES {
        if let Ok(length) = socket.send(&question).and_then(|_| socket.recv(&mut reply))
            && let Some(reply) = Reply::read(&reply[..length], &question)
        {
            return Ok(answer(reply));
        }
    }
    Ok(DnsAnswer::Silent)
}

fn answer(Reply { code, addresses }: Reply) -> DnsAnswer {
    const NO_ERROR: u8 = 0;
    const NO_SUCH_NAME: u8 = 3;
    const REFUSED: u8 = 5;
    match code {
        NO_ERROR if !addresses.is_empty() => DnsAnswer::Addresses(addresses),
        NO_ERROR | NO_SUCH_NAME => DnsAnswer::NoAddress,
        REFUSED => DnsAnswer::Refused,
        _ => DnsAnswer::ServerFailure,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_an_answer_and_silence_is_not() {
        let server = UdpSocket::bind("127.0.0.1:0").unwrap();
        let address = server.local_addr().unwrap();
        let refusing = std::thread::spawn(move || {
            let mut query = [0; 512];
            let (length, from) = server.recv_from(&mut query).unwrap();
            query[2] |= 0x80;
            query[3] = 5;
            server.send_to(&query[..length], from).unwrap();
            server
        });
        assert_eq!(ask(address, "web.test", IpFamily::V4, Duration::from_secs(60)).unwrap(), DnsAnswer::Refused);
        let _silent = refusing.join().unwrap();
        assert_eq!(ask(address, "web.test", IpFamily::V4, Duration::from_millis(30)).unwrap(), DnsAnswer::Silent);
    }

    #[test]
    fn a_link_local_resolver_keeps_its_interface() {
        assert_eq!(socket_address("fe80::1%lo"), Some("[fe80::1%1]:53".parse().unwrap()));
        assert_eq!(socket_address("resolver.test"), None);
    }
}
