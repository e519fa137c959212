//! What the compiler has been told, and which addresses that has touched since the last transaction.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::IpAddr,
    sync::Arc,
};

use evenkeel_api::network_policy::{self as api, Change, NamespacedName};
use evenkeel_config::IpFamily;
use ipnet::IpNet;

use super::{
    links::{self, Link, Owner},
    model::{Labels, Pod, Policy, Selection},
};

/// Who has an address. One with no holder is not isolated, and no selector matches it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    Pod {
        pod: Arc<Pod>,
        namespace_labels: Option<Arc<Labels>>,
    },
    /// A pod of this node that the API has not told of. Any policy may select it, so it is isolated.
    Unknown,
}

/// A policy, with a number that no other policy or version of it has.
pub(super) type Numbered = (u64, Policy);

#[derive(Default)]
struct Namespace {
    labels: Option<Arc<Labels>>,
    pods: BTreeMap<String, Arc<Pod>>,
    policies: BTreeMap<String, Numbered>,
}

#[derive(Default)]
pub(super) struct Inventory {
    pub subnets: Vec<IpNet>,
    pub links: Vec<Link>,
    /// The addresses of the links. Only the runtime is believed about these: the status of a pod lags behind.
    pub owners: BTreeMap<IpAddr, Owner>,
    namespaces: BTreeMap<String, Namespace>,
    /// The pods whose status has an address.
    claims: BTreeMap<IpAddr, Vec<Arc<Pod>>>,
    last_policy_number: u64,
    changed: BTreeSet<IpAddr>,
}

impl Inventory {
    pub fn new(subnets: &[IpNet]) -> Self {
        Self { subnets: subnets.into(), ..Self::default() }
    }

    pub fn apply(&mut self, change: Change) {
        let touched = match change {
            Change::Policy(name, spec) => {
                self.set_policy(&name, spec.map(|spec| Policy::new(&name.namespace, &spec)));
                name.namespace
            }
            Change::Namespace(name, labels) => {
                self.set_namespace(&name, labels);
                name
            }
            Change::Pod(name, pod) => {
                self.set_pod(&name, pod.map(|pod| Arc::new(Pod::new(&name.namespace, pod))));
                name.namespace
            }
        };
        let is_empty = |it: &Namespace| it.labels.is_none() && it.pods.is_empty() && it.policies.is_empty();
        if self.namespaces.get(&touched).is_some_and(is_empty) {
            self.namespaces.remove(&touched);
        }
    }

    fn set_policy(&mut self, name: &NamespacedName, new: Option<Policy>) {
        let namespace = self.namespaces.entry(name.namespace.clone()).or_default();
        let old = namespace.policies.get(&name.name).map(|(_, policy)| policy);
        if old == new.as_ref() {
            return;
        }
        for policy in old.into_iter().chain(&new) {
            for pod in namespace.pods.values().filter(|pod| policy.selects(pod)) {
                self.changed.extend(pod.addresses.iter());
            }
        }
        self.last_policy_number += 1;
        match new {
            Some(policy) => namespace.policies.insert(name.name.clone(), (self.last_policy_number, policy)),
            None => namespace.policies.remove(&name.name),
        };
        self.touch_local(|pod| pod.namespace == name.namespace);
    }

    fn set_namespace(&mut self, name: &str, labels: Option<api::Labels>) {
        let namespace = self.namespaces.entry(name.into()).or_default();
        let labels = labels.map(|labels| Arc::new(Labels::new(labels)));
        if namespace.labels != labels {
            namespace.labels = labels;
            self.changed.extend(namespace.pods.values().flat_map(|pod| pod.addresses.iter()));
            self.touch_local(|pod| pod.namespace == name);
        }
    }

    fn set_pod(&mut self, name: &NamespacedName, new: Option<Arc<Pod>>) {
        let pods = &mut self.namespaces.entry(name.namespace.clone()).or_default().pods;
        if pods.get(&name.name) == new.as_ref() {
            return;
        }
        if let Some(old) = pods.remove(&name.name) {
            for address in &old.addresses {
                let claimants = self.claims.entry(*address).or_default();
                claimants.retain(|claimant| !Arc::ptr_eq(claimant, &old));
                if claimants.is_empty() {
                    self.claims.remove(address);
                }
                self.changed.insert(*address);
            }
        }
        if let Some(new) = new {
            for address in &new.addresses {
                self.claims.entry(*address).or_default().push(new.clone());
                self.changed.insert(*address);
            }
            pods.insert(name.name.clone(), new);
        }
        self.touch_local(|pod| pod == name);
    }

    /// Returns whether they differ from those before.
    pub fn set_links(&mut self, links: Vec<Link>) -> bool {
        let links = links::usable(links, &self.subnets);
        if links == self.links {
            return false;
        }
        let owned = links.iter().flat_map(|link| link.addresses.iter().map(|address| (*address, link.owner.clone())));
        let before = mem::replace(&mut self.owners, owned.collect());
        let differs = |address: &&IpAddr| before.get(*address) != self.owners.get(*address);
        self.changed.extend(before.keys().chain(self.owners.keys()).filter(differs));
        self.links = links;
        true
    }

    fn touch_local(&mut self, is_touched: impl Fn(&NamespacedName) -> bool) {
        for (address, owner) in &self.owners {
            if matches!(owner, Owner::Pod { name, .. } if is_touched(name)) {
                self.changed.insert(*address);
            }
        }
    }

    pub fn touch_all(&mut self) {
        self.changed = self.claims.keys().chain(self.owners.keys()).copied().collect();
    }

    pub fn take_changed(&mut self) -> BTreeSet<IpAddr> {
        mem::take(&mut self.changed)
    }

    pub fn has_policies(&self) -> bool {
        self.namespaces.values().any(|namespace| !namespace.policies.is_empty())
    }

    pub fn is_local(&self, address: IpAddr) -> bool {
        self.subnets.iter().any(|subnet| subnet.contains(&address))
    }

    pub fn holder(&self, address: IpAddr) -> Option<Holder> {
        if self.is_local(address) {
            return self.local_holder(address);
        }
        // Without a subnet in its family, no pod of this node can talk to it.
        IpFamily::of(address).first_range(&self.subnets)?;
        match self.claims.get(&address)?.as_slice() {
            [pod] => Some(self.held_by(pod)),
            // One status is out of date, and there is no telling which.
            _ => None,
        }
    }

    fn local_holder(&self, address: IpAddr) -> Option<Holder> {
        let Owner::Pod { name, uid } = self.owners.get(&address)? else { return None };
        let namespace = self.namespaces.get(&name.namespace);
        if let Some(pod) = namespace.and_then(|namespace| namespace.pods.get(&name.name))
            && pod.uid == *uid
        {
            return Some(self.held_by(pod));
        }
        // A static pod, whose UID is a hash, may never get a mirror pod. Any other shows that our view is out of date.
        let is_static = !uid.contains('-');
        if is_static && namespace.is_none_or(|namespace| namespace.policies.is_empty()) {
            return None;
        }
        Some(Holder::Unknown)
    }

    fn held_by(&self, pod: &Arc<Pod>) -> Holder {
        let namespace_labels = self.namespaces.get(&pod.namespace).and_then(|namespace| namespace.labels.clone());
        Holder::Pod { pod: pod.clone(), namespace_labels }
    }

    pub fn policies_selecting(&self, pod: &Pod) -> Vec<&Numbered> {
        let policies = self.namespaces.get(&pod.namespace).into_iter().flat_map(|it| it.policies.values());
        policies.filter(|(_, policy)| policy.selects(pod)).collect()
    }

    /// The addresses in the status of the selected pods, or of all pods.
    pub fn addresses_of(&self, selections: Option<&[Selection]>) -> Vec<IpAddr> {
        let Some(selections) = selections else { return self.claims.keys().copied().collect() };
        let mut addresses = Vec::new();
        for (name, namespace) in &self.namespaces {
            let here =
                Vec::from_iter(selections.iter().filter(|it| it.has_namespace(name, namespace.labels.as_deref())));
            if here.is_empty() {
                continue;
            }
            for pod in namespace.pods.values() {
                if here.iter().any(|selection| selection.pods.matches(&pod.labels)) {
                    addresses.extend_from_slice(&pod.addresses);
                }
            }
        }
        addresses
    }
}
