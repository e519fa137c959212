//! The arguments of `network explain`.

use std::{net::IpAddr, str::FromStr};

use evenkeel_api::network_policy::{NamespacedName, Port, Protocol};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Pod,
    Service,
}

/// An address, or `[KIND/][NAMESPACE/]NAME`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Party {
    Address(IpAddr),
    Object { kind: Option<Kind>, namespace: Option<String>, name: String },
}

impl Party {
    /// The name of the object, if this can be one of that kind.
    pub(super) fn name_as(&self, wanted: Kind, default_namespace: &str) -> Option<NamespacedName> {
        match self {
            Self::Object { kind, namespace, name } if kind.is_none_or(|kind| kind == wanted) => {
                let namespace = namespace.as_deref().unwrap_or(default_namespace).into();
                Some(NamespacedName { namespace, name: name.clone() })
            }
            _ => None,
        }
    }
}

impl FromStr for Party {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        if let Ok(address) = bare.parse::<IpAddr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        let (kind, rest) = match text.split_once('/') {
            Some(("pod" | "pods" | "po", rest)) => (Some(Kind::Pod), rest),
            Some(("service" | "services" | "svc", rest)) => (Some(Kind::Service), rest),
            _ => (None, text),
        };
        let (namespace, name) = rest.split_once('/').map_or((None, rest), |(namespace, name)| (Some(namespace), name));
        let is_name = |it: &str| !it.is_empty() && it.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
        if !is_name(name) || !namespace.is_none_or(is_name) {
            return Err("write an address, NAME, NAMESPACE/NAME or service/NAMESPACE/NAME".into());
        }
        Ok(Self::Object { kind, namespace: namespace.map(String::from), name: name.into() })
    }
}

/// `PARTY:PORT[/PROTOCOL]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub party: Party,
    pub port: Port,
    /// Absent: that of the named port, or else TCP.
    pub protocol: Option<Protocol>,
}

impl Target {
    /// Whether it means this port of a pod or a Service.
    pub(super) fn is_port(&self, name: &str, number: u16, protocol: Protocol) -> bool {
        match &self.port {
            Port::Number(wanted) => *wanted == number && self.protocol.unwrap_or_default() == protocol,
            Port::Name(wanted) => wanted == name && self.protocol.is_none_or(|wanted| wanted == protocol),
        }
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let usage = "write TO:PORT, as in shop/db:5432, 10.96.0.10:53/udp or [fd00::7]:80";
        let (party, port) = text.rsplit_once(':').ok_or(usage)?;
        // Without brackets, the end of an IPv6 address could be taken for the port.
        if party.contains(':') && !party.ends_with(']') {
            return Err(usage.into());
        }
        let port = port.to_ascii_lowercase();
        let (port, protocol) = match port.split_once('/') {
            None => (port.as_str(), None),
            Some((port, "tcp")) => (port, Some(Protocol::Tcp)),
            Some((port, "udp")) => (port, Some(Protocol::Udp)),
            Some((port, "sctp")) => (port, Some(Protocol::Sctp)),
            Some(_) => return Err("the protocol must be tcp, udp or sctp".into()),
        };
        let port = match port.parse::<u16>() {
            Ok(number @ 1..) => Port::Number(number),
            _ if port.contains(|c: char| c.is_ascii_alphabetic()) => Port::Name(port.into()),
            _ => return Err("the port must be a name, or a number from 1 to 65535".into()),
        };
        Ok(Self { party: party.parse()?, port, protocol })
    }
}
