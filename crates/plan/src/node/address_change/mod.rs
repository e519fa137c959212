//! When a node moves to another address: its config asks for that, or its host has lost or regained one.
//!
//! Of the facts, only the interfaces and the routes are read.

#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, fmt, net::IpAddr, time::Duration};

use evenkeel_api::node_state::{
    NodeState,
    addresses::{AddressHistory, LostAddress},
    generations::Generation,
};
use evenkeel_config::{IpFamily, Problem};
use ipnet::IpNet;

use super::identity::{self, default_address, usable};
use crate::{
    host::facts::{Facts, Interface, Unusable},
    network::ranges::range_holding,
    rollout::{generation, refusals},
};

/// During a boot, addresses come and go.
pub(super) const SETTLES_WITHIN: Duration = Duration::from_secs(5);
/// Only time tells an address that floats from one that was added before the old one was deleted.
pub(super) const COMES_BACK_WITHIN: Duration = Duration::from_secs(60);
/// In seconds. After that, the old address may well come back as a floating one.
const REGAINED_WITHIN: i64 = 24 * 3600;
const MOST_OTHERS: usize = 64;
const MOST_LOST: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub to: IpAddr,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Configured,
    RolledBack,
    Regained,
    Replaced,
    /// The host has only an address left that may be a floating one.
    LastResort,
}

impl Move {
    /// How long the same move must be called for before the node makes it.
    pub fn delay(self) -> Duration {
        match self.cause {
            Cause::Configured | Cause::RolledBack => Duration::ZERO,
            Cause::Regained | Cause::Replaced => SETTLES_WITHIN,
            Cause::LastResort => COMES_BACK_WITHIN,
        }
    }

    pub fn apply(self, node: &mut NodeState) {
        match self.cause {
            Cause::Configured => generation::move_as_configured(node, self.to),
            Cause::RolledBack => node.addresses.configured_move = None,
            Cause::Regained | Cause::Replaced | Cause::LastResort => {}
        }
        node.identity.address = self.to;
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Configured => "its Node document asks for that",
            Self::RolledBack => "the change of its address was rolled back",
            Self::Regained => "the host has its own address again",
            Self::Replaced | Self::LastResort => "the host has lost the node's address",
        })
    }
}

pub fn next_move(node: &NodeState, facts: &Facts) -> Option<Move> {
    let own = node.identity.address;
    let because = |cause| move |to| Move { to, cause };
    if let Some(Ok(to)) = configured(node, facts)
        && to != own
    {
        return Some(Move { to, cause: Cause::Configured });
    }
    if let Some(to) = before_rollback(node).filter(|to| *to != own && facts.has_address(*to)) {
        return Some(Move { to, cause: Cause::RolledBack });
    }
    if node.generations.desired.node().is_some_and(|document| document.address.is_some()) {
        return None;
    }
    regained(node, facts).map(because(Cause::Regained)).or_else(|| successor(node, facts))
}

/// The address that `up` moves to with no delay, if the node's own is gone.
pub fn successor_address(node: &NodeState, facts: &Facts) -> Option<IpAddr> {
    if facts.has_address(node.identity.address) {
        return None;
    }
    let Move { to, cause } = next_move(node, facts)?;
    if cause == Cause::LastResort && node.addresses.others.contains(&to) { None } else { Some(to) }
}

/// The address that an unconfirmed change of `address` or `interface` asks for, or why this host cannot give it.
pub fn configured(node: &NodeState, facts: &Facts) -> Option<Result<IpAddr, Problem>> {
    let generations = &node.generations;
    let good = generations.last_good.as_ref().filter(|_| generations.is_unconfirmed())?;
    let document = generations.desired.node()?;
    let index = generations.desired.document?;
    if !identity::chooses_anew(good.node(), document) {
        return None;
    }
    let mut document = document.clone();
    if document.address.is_none() && identity::is_on_named_interface(node, &document, facts) {
        document.address = Some(node.identity.address);
    }
    let path = |key: &str| format!("nodes.{index}.{key}");
    let mut facts = facts.clone();
    identity::mark_floating(&mut facts, &generations.desired.config.cluster);
    let family = IpFamily::of(node.identity.address);
    Some(identity::choose_address(&document, family, &facts, path).and_then(|address| {
        match range_holding(address, &generations.desired.config.cluster.network) {
            Some(range) => Err(Problem::new(path("interface"), format!("its address, {address}, is inside {range}"))),
            None => Ok(address),
        }
    }))
}

fn before_rollback(node: &NodeState) -> Option<IpAddr> {
    let moved = node.addresses.configured_move?;
    let Generation { epoch, number, serial, .. } = node.generations.desired;
    // A node's own rollback lowers the serial, and the cluster's lowers the number.
    let is_rolled_back = epoch == moved.epoch && (serial < moved.serial || number < moved.number);
    is_rolled_back.then_some(moved.from)
}

/// Tools for virtual IPs can give those a lifetime too, but as a /32. An IPv6 address with a lifetime proves nothing,
/// because a router gives one to a host that has a static address too.
fn is_from_dhcp(interface: &Interface, own: &IpNet) -> bool {
    own.addr().is_ipv4() && interface.expiring.contains(&own.addr()) && !interface.is_host_only(own)
}

/// An address of the cluster's is never the node's own, whichever interface has it.
fn can_be_taken(node: &NodeState, interface: &Interface, address: IpAddr) -> bool {
    let cluster = &node.generations.desired.config.cluster;
    usable(interface, IpFamily::of(node.identity.address)).any(|own| own == address)
        && range_holding(address, &cluster.network).is_none()
        && !identity::api_addresses(cluster).any(|shared| shared == address)
}

/// An address that the node has lost and the host has again, or else a new one from DHCP in its place.
fn regained(node: &NodeState, facts: &Facts) -> Option<IpAddr> {
    let present = facts.find_address(node.identity.address);
    let mut lost = node.addresses.lost.iter().take_while(|lost| lost.address != node.identity.address).peekable();
    if lost.peek().is_none() || present.is_some_and(|(interface, own)| is_from_dhcp(interface, own)) {
        return None;
    }
    let mut from_dhcp = present.into_iter().flat_map(|(interface, _)| {
        interface.addresses.iter().filter(|own| is_from_dhcp(interface, own)).map(move |own| (interface, own))
    });
    let is_on_floating = present.is_some_and(|(interface, own)| interface.looks_floating(own));
    let is_no_worse = |(interface, own): &(&Interface, &IpNet)| is_on_floating || !interface.looks_floating(own);
    let is_better = |found: &(&Interface, &IpNet)| is_no_worse(found) && can_be_taken(node, found.0, found.1.addr());
    let is_back = |lost: &&LostAddress| {
        let found = facts.find_address(lost.address);
        found.is_some_and(|found| if lost.was_extra_name { is_no_worse(&found) } else { is_better(&found) })
    };
    let back = lost.find(is_back).map(|lost| lost.address);
    let to = back.or_else(|| from_dhcp.find(is_better).map(|(_, own)| own.addr()))?;
    // With most voters on this host, etcd has a quorum only at the address that the membership has.
    let registered = node.cluster.membership_view.as_ref().map(|view| view.me.identity.address);
    let costs_quorum = present.is_some() && refusals::has_auxiliaries(node) && registered != Some(to);
    if costs_quorum { None } else { Some(to) }
}

/// While the old interface is there, no other counts: its cable or its DHCP server may only be late.
fn successor(node: &NodeState, facts: &Facts) -> Option<Move> {
    let address = node.identity.address;
    let is_tentative = facts.interfaces.iter().any(|link| link.unusable.contains(&(address, Unusable::Tentative)));
    if facts.has_address(address) || is_tentative {
        return None;
    }
    let family = IpFamily::of(address);
    let named = node.generations.desired.node().and_then(|document| document.interface.as_ref());
    let default = default_address(facts, family);
    let Some(interface) = named.or(node.interface.as_ref()).and_then(|name| facts.interface(name)) else {
        let (interface, own) = facts.find_address(default.filter(|_| named.is_none())?)?;
        return move_to(node, interface, own);
    };
    let has_default_route =
        facts.default_route(family).is_some_and(|route| route.interface.as_ref() == Some(&interface.name));
    // A lone /32 or /128 with no route is more likely an address that floats between hosts.
    let candidates = interface.addresses_in(family).filter(|own| !interface.is_host_only(own) || has_default_route);
    let moves = candidates.filter_map(|own| move_to(node, interface, own));
    moves.min_by_key(|candidate| (candidate.delay(), Some(candidate.to) != default))
}

fn move_to(node: &NodeState, interface: &Interface, own: &IpNet) -> Option<Move> {
    let to = own.addr();
    let was_beside = node.addresses.others.contains(&to) && !is_from_dhcp(interface, own);
    let looks_floating = interface.looks_floating(own);
    if !can_be_taken(node, interface, to) || (was_beside && looks_floating) {
        return None;
    }
    let is_doubtful = was_beside || (looks_floating && !interface.expiring.contains(&to));
    Some(Move { to, cause: if is_doubtful { Cause::LastResort } else { Cause::Replaced } })
}

/// The interface and the history that the node is to store. `now` is in Unix seconds.
pub fn noted(node: &NodeState, facts: &Facts, now: i64) -> (Option<String>, AddressHistory) {
    let address = node.identity.address;
    let mut history = node.addresses.clone();
    history.lost.retain(|lost| now.saturating_sub(lost.at) < REGAINED_WITHIN || lost.address == address);
    let place = history.lost.iter().position(|lost| lost.address == address);
    let Some((interface, _)) = facts.find_address(address) else {
        if place.is_none() {
            history.lost.truncate(MOST_LOST - 1);
            let mut extra_names = identity::api_addresses(&node.generations.desired.config.cluster);
            let was_extra_name = extra_names.any(|name| name == address);
            history.lost.push(LostAddress { address, at: now, was_extra_name });
        }
        return (node.interface.clone(), history);
    };
    history.lost.truncate(place.unwrap_or(MOST_LOST));
    let is_other = |own: &&IpNet| own.addr() != address && !is_from_dhcp(interface, own);
    let others: BTreeSet<_> = interface.addresses_in(IpFamily::of(address)).filter(is_other).map(IpNet::addr).collect();
    history.others.remove(&address);
    history.others.extend(&others);
    if history.others.len() > MOST_OTHERS {
        history.others = others;
    }
    (Some(interface.name.clone()), history)
}
