//! A node's word to the controllers, and their answer. Either can arrive late.

use evenkeel_api::{etcd::MemberReport, node_api::Heartbeat};
use evenkeel_config::{Component, Sha256};
use evenkeel_plan::{etcd::repair, membership::admission, node::heartbeat::ClusterAnswer};

use crate::{
    harm::{Harm, Safeguard},
    hosts::{self, Seconds},
    node::Node,
    world::{MAIN, World, note},
};
use evenkeel_plan::etcd::local_members;
use evenkeel_plan::membership::join_state;
use evenkeel_plan::node::heartbeat;

pub struct Letter {
    due: Seconds,
    host: usize,
    key: Sha256,
    content: Content,
}

enum Content {
    Word(Box<Heartbeat>),
    Answer(ClusterAnswer),
}

impl World {
    pub fn heartbeat(&mut self, node: &mut Node) -> Result<(), Harm> {
        let word = self.word_of(node);
        let is_up_to_date = node
            .state
            .cluster
            .membership_view
            .as_ref()
            .is_some_and(|membership_view| membership_view.revision == self.membership.revision);
        if (is_up_to_date && node.told.as_ref() == Some(&word)) || !self.has_contact(node) {
            return Ok(());
        }
        if self.weather.strikes(&mut self.rng) {
            let due = self.hosts.now + self.rng.u32(1..8);
            let content = Content::Word(Box::new(word.clone()));
            self.mail.push(Letter { due, host: node.host, key: node.key, content });
        }
        let heard = self.take_word(node.key, &word)?;
        node.told = Some(word);
        if self.weather.strikes(&mut self.rng) {
            let due = self.hosts.now + self.rng.u32(1..40);
            let content = Content::Answer(heard.clone());
            self.mail.push(Letter { due, host: node.host, key: node.key, content });
        }
        if !self.is_killed_here(node) {
            self.hear(node, &heard);
        }
        Ok(())
    }

    pub fn deliver_mail(&mut self) -> Result<(), Harm> {
        while let Some(at) = self.mail.iter().position(|letter| letter.due <= self.hosts.now) {
            let Letter { host, key, content, .. } = self.mail.remove(at);
            match content {
                Content::Word(word) if self.etcds[MAIN].working_leader(&self.hosts).is_some() => {
                    note!(self, "! an old word of {} arrives", hosts::name(host));
                    self.take_word(key, &word)?;
                }
                Content::Word(_) => {}
                Content::Answer(heard) => {
                    let Some(mut node) = self.nodes[host].take() else { continue };
                    if node.key == key && self.agent_runs(&node) {
                        self.hear(&mut node, &heard);
                    }
                    self.nodes[host] = Some(node);
                }
            }
        }
        Ok(())
    }

    fn word_of(&self, node: &Node) -> Heartbeat {
        if node.state.cluster.is_joining() {
            let own = self.server(self.spot(node.host, Component::Etcd));
            let is_its_member = node.keepers[0].started_with
                == node.state.etcd.local_member(Component::Etcd).added_member.map(|it| it.id);
            let works = is_its_member && own.answers() && self.etcds[MAIN].hears_leader(own, &self.hosts);
            return Heartbeat { reached: join_state::milestone(&node.state, true, works), ..Heartbeat::default() };
        }
        let rendered = node.keepers.iter().map(|it| (it.component, hosts::sockets(node.host, it.component))).collect();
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

    fn take_word(&mut self, key: Sha256, word: &Heartbeat) -> Result<ClusterAnswer, Harm> {
        let Ok(member) = admission::member_with(&self.membership, key) else { return Ok(ClusterAnswer::Out) };
        let id = member.id.clone();
        let host = hosts::of(member);
        let is_news = |(component, report): (&Component, &MemberReport)| {
            member
                .etcd_members
                .get(component)
                .is_none_or(|etcd_member| etcd_member.claim != report.claim || etcd_member.member_state.id().is_none())
        };
        if word.reached.is_some() || word.etcd_members.iter().flatten().any(is_news) {
            let mut membership = (*self.membership).clone();
            admission::sync(&mut membership, key, word, &self.config).unwrap();
            word.etcd_members
                .iter()
                .for_each(|it| repair::hear(&mut membership, &id, it, &self.policy, self.hosts.unix_time()));
            if membership.members[&id] != self.membership.members[&id] {
                self.write_membership(membership)?;
                note!(self, "{} reports, and is {}", hosts::name(host), self.describe(host));
            }
        }
        Ok(ClusterAnswer::MembershipView(Box::new(self.membership.view_of(&self.membership.members[&id]))))
    }

    fn hear(&mut self, node: &mut Node, heard: &ClusterAnswer) {
        if !self.keeps(Safeguard::NewestView) {
            node.state.cluster.membership_view = None;
        }
        heartbeat::apply_answer(&mut node.state, heard);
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
