//! Keeps the compiler in step with the feed and with this node's pods, and the kernel's tables in step with the compiler.

use std::{collections::BTreeSet, future::pending, mem, time::Duration};

use anyhow::{Context, Result};
use evenkeel_api::network_policy::Revisions;
use evenkeel_host::{
    attachments::{self, Changes, Live, LivePod},
    memory,
    netlink::{self, conntrack, nftables, table_events::TableEvents},
    nft, policy_journal,
};
use evenkeel_plan::{
    network::{
        policy::{self, Compiler, Link, Owner, TABLE, TABLES},
        policy_feed::{
            enforcement::{self, Enforcement, Interference, Knowledge, Tables},
            follower::Update,
        },
        probe,
    },
    node::repairs::Repair,
};
use tokio::time::{Instant, sleep_until};
use tracing::{debug, info};

use super::{Input, subscription::News};
use crate::node::repairs;

/// Limits the cost of fighting another program that undoes our changes.
const BETWEEN_REWRITES: Duration = Duration::from_millis(200);
/// No file changes when a pod's link is renamed.
const READ_LINKS_EVERY: Duration = Duration::from_secs(5);
const CANNOT_WRITE: &str = "cannot enforce NetworkPolicies, for which the kernel needs CONFIG_NF_TABLES_BRIDGE; \
                            to run without them, set `network.policy: false`";

#[derive(Default)]
pub(super) struct Rules {
    input: Option<Input>,
    /// Absent until a controller or the journal has said what the policies are.
    known: Option<Known>,
    policies_are_coming: bool,
    needs_snapshot: bool,
    feed_failure: Option<String>,

    /// The sandboxes that the tables know. Absent while there are no tables.
    admitted: Option<BTreeSet<String>>,
    pod_changes: Changes,
    /// Absent: they are to be read now.
    links_read_at: Option<Instant>,

    /// What this agent last wrote.
    written: Option<Tables>,
    /// The tables lack something that the compiler takes for written.
    must_rewrite: bool,
    rewritten_at: Option<Instant>,
    events: Option<TableEvents>,
}

struct Known {
    compiler: Compiler,
    revisions: Option<Revisions>,
    journal: Journal,
}

#[derive(Clone, Copy, PartialEq)]
enum Journal {
    Empty,
    /// With its size after its first update.
    Whole(u64),
    /// It cannot be continued until the next snapshot.
    Broken,
}

impl Known {
    fn nothing(input: &Input) -> Self {
        Self { compiler: Compiler::new(&input.subnets, input.api_service), revisions: None, journal: Journal::Empty }
    }

    fn from_journal(input: &Input) -> Option<Self> {
        let mut known = Self { journal: Journal::Broken, ..Self::nothing(input) };
        for update in policy_journal::updates() {
            known.apply(&update).ok()?;
        }
        known.compiler.has_policies().then_some(known)
    }

    fn apply(&mut self, update: &Update) -> serde_json::Result<()> {
        update.for_each_change(|change| self.compiler.apply(change))?;
        self.revisions = Some(update.revisions.clone());
        Ok(())
    }

    /// Returns whether a snapshot should replace the journal. A full /run must not hold up the rules.
    fn write_journal(&mut self, update: &Update) -> bool {
        if self.compiler.has_policies() && self.journal != Journal::Broken {
            match (policy_journal::write(update), self.journal) {
                (Ok(bytes), Journal::Whole(first)) => return enforcement::is_journal_too_long(first, bytes),
                (Ok(bytes), _) => {
                    self.journal = Journal::Whole(bytes);
                    return false;
                }
                (Err(error), _) => debug!("{error:#}"),
            }
            self.journal = Journal::Broken;
        }
        let _ = policy_journal::remove_updates();
        false
    }
}

impl Rules {
    pub fn is_on(&self) -> bool {
        self.input.is_some()
    }

    pub fn take_need_for_snapshot(&mut self) -> bool {
        mem::take(&mut self.needs_snapshot)
    }

    pub fn revisions(&self) -> Option<Revisions> {
        self.known.as_ref()?.revisions.clone()
    }

    /// Waits until a pod has come or gone, or something else has changed the tables.
    pub async fn host_changed(&mut self) {
        let follows_pods = self.known.as_ref().is_some_and(|known| known.compiler.has_policies());
        let Self { events: Some(events), pod_changes, links_read_at, rewritten_at, .. } = self else {
            return pending().await;
        };
        let tables_changed = async {
            events.changed().await;
            sleep_until(rewritten_at.map_or_else(Instant::now, |at| at + BETWEEN_REWRITES)).await;
        };
        tokio::select! {
            () = tables_changed => return,
            () = pod_changes.next(), if follows_pods => {}
            () = sleep_until(links_read_at.unwrap_or_else(Instant::now) + READ_LINKS_EVERY), if follows_pods => {}
        }
        *links_read_at = None;
    }

    pub fn reconcile(&mut self, input: Option<Input>, news: Option<News>) -> Result<Enforcement> {
        let Some(input) = input else {
            *self = Self { written: self.written, ..Self::default() };
            policy_journal::remove_updates()?;
            return self.remove_tables().map(|()| Enforcement::Idle(None));
        };
        if self.input.as_ref() != Some(&input) {
            self.start_over(&input);
        } else if let Some(news) = news {
            self.take_in(news, &input)?;
        }

        let knowledge = match &self.known {
            Some(known) if known.compiler.has_policies() => Knowledge::Policies,
            _ if self.policies_are_coming => Knowledge::PoliciesAreComing,
            Some(_) => Knowledge::NoPolicy,
            None => Knowledge::Nothing { has_pods: !attachments::live().pods.is_empty() },
        };
        let failure = self.feed_failure.clone();
        match enforcement::wanted(knowledge, self.admitted.as_ref()) {
            None => {
                self.events = None;
                let has_tables = nftables::count_tables(TABLE).is_ok_and(|count| count > 0);
                let had_rules = has_tables || self.admitted.is_some();
                Ok(if had_rules { Enforcement::InForce(failure) } else { Enforcement::Idle(failure) })
            }
            Some(Tables::Absent) => self.remove_tables().map(|()| Enforcement::Idle(failure)),
            Some(Tables::Closed) => match self.close(&input) {
                Ok(()) if self.policies_are_coming => Ok(Enforcement::InForce(failure)),
                Ok(()) => Ok(Enforcement::Closed(failure)),
                // Such a kernel is sound for a cluster with no policy. With one, the next write fails too.
                Err(error) => {
                    debug!("{error:#}");
                    Ok(Enforcement::Idle(failure))
                }
            },
            Some(Tables::Policies) => self.enforce().map(|()| Enforcement::InForce(failure)),
        }
    }

    /// At the agent's start, and when the node's subnets change.
    fn start_over(&mut self, input: &Input) {
        let has_no_policy = self.known.take().is_some_and(|known| !known.compiler.has_policies());
        self.known = if has_no_policy { Some(Known::nothing(input)) } else { Known::from_journal(input) };
        self.admitted = policy_journal::admitted();
        if self.known.is_some() && self.admitted.is_some() {
            self.written = self.written.or(Some(Tables::Policies));
        }
        self.input = Some(input.clone());
        self.needs_snapshot = true;
        self.must_rewrite = true;
        self.links_read_at = None;
    }

    fn take_in(&mut self, news: News, input: &Input) -> Result<()> {
        match news {
            News::Update(update) => {
                self.feed_failure = None;
                self.policies_are_coming = false;
                if update.is_snapshot {
                    self.known = Some(Known::nothing(input));
                    self.must_rewrite = true;
                    self.links_read_at = None;
                }
                let Some(mut known) = self.known.take() else { return Ok(()) };
                if let Err(error) = known.apply(&update) {
                    self.needs_snapshot = true;
                    return Err(error).context("cannot understand the NetworkPolicies that a controller has sent");
                }
                self.needs_snapshot |= known.write_journal(&update);
                self.known = Some(known);
            }
            // Tables that exist already keep new pods closed.
            News::PoliciesAreComing if self.admitted.is_some() => {}
            News::PoliciesAreComing => {
                self.policies_are_coming = true;
                self.admit(attachments::live().pods.iter().map(|pod| pod.link.sandbox.clone()).collect());
            }
            // Nothing is enforced anywhere until a controller does.
            News::NotServed => {
                let has_policies = self.known.get_or_insert_with(|| Known::nothing(input)).compiler.has_policies();
                self.feed_failure = has_policies.then(|| "no controller that answers enforces them".into());
            }
            News::Failed(why) => self.feed_failure = Some(why),
        }
        Ok(())
    }

    fn remove_tables(&mut self) -> Result<()> {
        self.events = None;
        self.pod_changes = Changes::default();
        self.links_read_at = None;
        // A kernel that cannot list tables has none.
        if nftables::count_tables(TABLE).unwrap_or_default() > 0 {
            nft::apply(&[policy::remove()])?;
        }
        if self.written.replace(Tables::Absent) == Some(Tables::Policies) {
            info!("removed the rules for NetworkPolicies");
            memory::release();
        }
        self.admitted = None;
        policy_journal::set_admitted(None)
    }

    fn close(&mut self, input: &Input) -> Result<()> {
        let live = attachments::live();
        let is_admitted = |pod: &&LivePod| self.admitted.as_ref().is_some_and(|all| all.contains(&pod.link.sandbox));
        let running = Vec::from_iter(live.pods.iter().filter(is_admitted));
        let script = |_: Option<&mut Known>, is_whole: bool| {
            if !is_whole {
                return String::new();
            }
            let open = links(&live, &running).into_iter().map(|link| Link { owner: Owner::Unrestricted, ..link });
            let mut compiler = Known::nothing(input).compiler;
            compiler.set_links(open.collect());
            compiler.whole()
        };
        self.write(Tables::Closed, script)?;
        self.admit(running.iter().map(|pod| pod.link.sandbox.clone()).collect());
        Ok(())
    }

    fn enforce(&mut self) -> Result<()> {
        // Its failure keeps new pods closed, and must not hold up changes to the others.
        let links = if self.links_read_at.is_none() { self.follow_pods() } else { Ok(()) };
        self.write(Tables::Policies, |known, is_whole| match known {
            Some(known) if is_whole => known.compiler.whole(),
            Some(known) => known.compiler.take_commands(),
            None => String::new(),
        })?;
        links
    }

    /// Tells the compiler of this node's links. A new pod's is among them only once its addresses have no connections.
    fn follow_pods(&mut self) -> Result<()> {
        self.pod_changes.arm();
        let live = attachments::live();
        // Pods that ran before there were rules keep their connections.
        let is_new = |pod: &LivePod| self.admitted.as_ref().is_some_and(|known| !known.contains(&pod.link.sandbox));
        let new_addresses = live.pods.iter().filter(|pod| is_new(pod)).flat_map(|pod| pod.addresses.clone());
        let deleted = conntrack::delete_connections(&BTreeSet::from_iter(new_addresses));
        let pods = Vec::from_iter(live.pods.iter().filter(|pod| deleted.is_ok() || !is_new(pod)));

        if let Some(known) = &mut self.known {
            known.compiler.set_links(links(&live, &pods));
        }
        self.admit(pods.iter().map(|pod| pod.link.sandbox.clone()).collect());
        deleted.context("cannot delete the connections of the pod that had a new pod's address")?;
        self.links_read_at = Some(Instant::now());
        Ok(())
    }

    fn admit(&mut self, sandboxes: BTreeSet<String>) {
        if self.admitted.as_ref() != Some(&sandboxes) {
            if let Err(error) = policy_journal::set_admitted(Some(&sandboxes)) {
                debug!("{error:#}");
            }
            self.admitted = Some(sandboxes);
        }
    }

    /// `script` gives the commands for the whole tables, or for what has changed.
    fn write(&mut self, tables: Tables, script: impl Fn(Option<&mut Known>, bool) -> String) -> Result<()> {
        let events = match &mut self.events {
            Some(events) => events,
            none => none.insert(TableEvents::subscribe(TABLE)?),
        };
        let were_in_place = self.written == Some(tables);
        let interference = events.take();
        if were_in_place && !self.must_rewrite && interference == Interference::None {
            let commands = script(self.known.as_mut(), false);
            if commands.is_empty() {
                return Ok(());
            }
            match events.ignoring(|| nft::apply(&[commands])) {
                Ok(()) => return Ok(()),
                Err(error) => debug!("the rules for NetworkPolicies are written anew: {error:#}"),
            }
        }

        self.must_rewrite = true;
        let are_all_there = nftables::count_tables(TABLE).is_ok_and(|count| count == TABLES.len());
        let damage = enforcement::damage(were_in_place, are_all_there, interference.max(events.take()));
        let commands = script(self.known.as_mut(), true);
        events.ignoring(|| nft::apply(&[commands])).context(CANNOT_WRITE)?;
        self.must_rewrite = false;
        self.written = Some(tables);
        self.rewritten_at = Some(Instant::now());
        memory::release();
        if let Some(damage) = damage {
            repairs::report(Repair::Rules, format!("wrote the nftables table {TABLE} again, because it was {damage}"));
        } else if !were_in_place && tables == Tables::Policies {
            info!("wrote the rules for NetworkPolicies");
        }
        Ok(())
    }
}

fn links(live: &Live, pods: &[&LivePod]) -> Vec<Link> {
    // It only tells of a link that has been renamed.
    let interfaces = netlink::interfaces().unwrap_or_default();
    let of_pods = pods.iter().map(|pod| Link {
        name: pod.link.find(&interfaces).map_or(&pod.link.name, |interface| &interface.name).clone(),
        addresses: pod.addresses.clone(),
        owner: Owner::Pod { name: pod.name.clone(), uid: pod.uid.clone() },
    });
    let of_probe =
        Link { name: probe::LINK.into(), addresses: live.probe_addresses.clone(), owner: Owner::Unrestricted };
    of_pods.chain([of_probe]).collect()
}
