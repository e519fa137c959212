//! A node's heartbeat, and their answer. Either can arrive late.

use evenkeel_api::{etcd::MemberReport, node_api::Heartbeat};
use evenkeel_config::{Component, Sha256};
use evenkeel_plan::{
    etcd::{local_members, members},
    membership::{admission, join_state},
    node::heartbeat::{self, ClusterAnswer},
};

use crate::{
    harm::{Harm, Safeguard},
    hosts::{self, Seconds},
    node::Node,
    world::{MAIN, World, note},
};

pub struct LateMessage {
    due: Seconds,
    host: usize,
    key: Sha256,
    content: Content,
}

enum Content {
    Heartbeat(Box<Heartbeat>),
    Answer(ClusterAnswer),
}

impl World {
    pub fn heartbeat(&mut self, node: &mut Node) -> Result<(), Harm> {
        let heartbeat = self.heartbeat_of(node);
        let is_up_to_date = node
            .state
            .cluster
            .membership_view
            .as_ref()
            .is_some_and(|membership_view| membership_view.revision == self.membership.revision);
        if (is_up_to_date && node.last_heartbeat.as_ref() == Some(&heartbeat)) || !self.has_contact(node) {
            return Ok(());
        }
        if self.faults.strikes(&mut self.rng) {
            let due = self.hosts.now + self.rng.u32(1..8);
            let content = Content::Heartbeat(Box::new(heartbeat.clone()));
            self.late_messages.push(LateMessage { due, host: node.host, key: node.key, content });
        }
        let answer = self.receive_heartbeat(node.key, &heartbeat)?;
        node.last_heartbeat = Some(heartbeat);
        if self.faults.strikes(&mut self.rng) {
            let due = self.hosts.now + self.rng.u32(1..40);
            let content = Content::Answer(answer.clone());
            self.late_messages.push(LateMessage { due, host: node.host, key: node.key, content });
        }
        if !self.is_killed_here(node) {
            self.receive_answer(node, &answer);
        }
        Ok(())
    }

    pub fn deliver_late_messages(&mut self) -> Result<(), Harm> {
        while let Some(at) = self.late_messages.iter().position(|message| message.due <= self.hosts.now) {
            let LateMessage { host, key, content, .. } = self.late_messages.remove(at);
            match content {
                Content::Heartbeat(heartbeat) if self.etcds[MAIN].working_leader(&self.hosts).is_some() => {
                    note!(self, "! an old heartbeat of {} arrives", hosts::name(host));
                    self.receive_heartbeat(key, &heartbeat)?;
                }
                Content::Heartbeat(_) => {}
                Content::Answer(answer) => {
                    let Some(mut node) = self.nodes[host].take() else { continue };
                    if node.key == key && self.agent_runs(&node) {
                        self.receive_answer(&mut node, &answer);
                    }
                    self.nodes[host] = Some(node);
                }
            }
        }
        Ok(())
    }

    fn heartbeat_of(&self, node: &Node) -> Heartbeat {
        if node.state.cluster.is_joining() {
            let own = self.server(self.spot(node.host, Component::Etcd));
            let is_its_member = node.supervised[0].started_with
                == node.state.etcd.local_member(Component::Etcd).added_member.map(|added| added.id);
            let works = is_its_member && own.answers() && self.etcds[MAIN].hears_leader(own, &self.hosts);
            return Heartbeat { reached: join_state::milestone(&node.state, true, works), ..Heartbeat::default() };
        }
        let rendered = node
            .supervised
            .iter()
            .map(|supervised| (supervised.component, hosts::sockets(node.host, supervised.component)))
            .collect();
        Heartbeat {
            etcd_members: local_members::reports(&node.state, &rendered, &node.findings),
            ..Heartbeat::default()
        }
    }

    fn has_contact(&self, node: &Node) -> bool {
        self.nodes.iter().flatten().map(|other| &**other).chain([node]).any(|other| {
            self.agent_runs(other)
                && self.hosts.linked(node.host, other.host)
                && self.membership.members.get(&other.state.id).is_some_and(|member| member.phase.serves())
                && self.reaches_membership(other)
        })
    }

    fn receive_heartbeat(&mut self, key: Sha256, heartbeat: &Heartbeat) -> Result<ClusterAnswer, Harm> {
        let Ok(member) = admission::member_with(&self.membership, key) else { return Ok(ClusterAnswer::Out) };
        let id = member.id.clone();
        let host = hosts::of(member);
        let is_news = |(component, report): (&Component, &MemberReport)| {
            member
                .etcd_members
                .get(component)
                .is_none_or(|etcd_member| etcd_member.claim != report.claim || etcd_member.member_state.id().is_none())
        };
        if heartbeat.reached.is_some() || heartbeat.etcd_members.iter().flatten().any(is_news) {
            let mut membership = (*self.membership).clone();
            admission::sync(&mut membership, key, heartbeat, &self.config).unwrap();
            if let Some(reports) = &heartbeat.etcd_members {
                members::apply_reports(&mut membership, &id, reports, &self.policy, self.hosts.unix_time());
            }
            if membership.members[&id] != self.membership.members[&id] {
                self.write_membership(membership)?;
                note!(self, "{} reports, and is {}", hosts::name(host), self.describe(host));
            }
        }
        Ok(ClusterAnswer::MembershipView(Box::new(self.membership.view_of(&self.membership.members[&id]))))
    }

    fn receive_answer(&mut self, node: &mut Node, answer: &ClusterAnswer) {
        if !self.keeps(Safeguard::NewestView) {
            node.state.cluster.membership_view = None;
        }
        heartbeat::apply_answer(&mut node.state, answer);
        node.render_pool();
        self.events += 1;
    }

    pub fn describe(&self, host: usize) -> String {
        let Some(member) = self.member_on(host) else { return "no member".into() };
        let etcd_members = member.etcd_members.iter().map(|(name, etcd_member)| {
            format!("; {name} {:?}, claims {:?}", etcd_member.member_state, etcd_member.claim)
        });
        format!("{:?}{}", member.phase, etcd_members.collect::<String>()).replace('"', "")
    }
}
