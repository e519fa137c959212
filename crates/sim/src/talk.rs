//! A node's word to the controllers, and their answer. Either can arrive late.

use evenkeel_config::{Component, Sha256};
use evenkeel_plan::{admission, node_api::Sync, post::Report, seating, standing::Heard};

use crate::{
    harm::{Harm, Safeguard},
    hosts::{self, Seconds},
    node::Node,
    world::{MAIN, World, note},
};

pub struct Letter {
    due: Seconds,
    host: usize,
    key: Sha256,
    content: Content,
}

enum Content {
    Word(Box<Sync>),
    Answer(Heard),
}

impl World {
    pub fn talk(&mut self, node: &mut Node) -> Result<(), Harm> {
        let word = self.word_of(node);
        let is_up_to_date = node.state.share.as_ref().is_some_and(|share| share.revision == self.roster.revision);
        if (is_up_to_date && node.told.as_ref() == Some(&word)) || !self.has_contact(node) {
            return Ok(());
        }
        if self.weather.strikes(&mut self.rng) {
            let (due, content) = (self.hosts.now + self.rng.u32(1..8), Content::Word(Box::new(word.clone())));
            self.mail.push(Letter { due, host: node.host, key: node.key, content });
        }
        let heard = self.take_word(node.key, &word)?;
        node.told = Some(word);
        if self.weather.strikes(&mut self.rng) {
            let (due, content) = (self.hosts.now + self.rng.u32(1..40), Content::Answer(heard.clone()));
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

    fn word_of(&self, node: &Node) -> Sync {
        if node.state.is_joining() {
            let own = self.server(self.spot(node.host, Component::Etcd));
            let is_its_seat = node.keepers[0].started_with == node.state.holding(Component::Etcd).seat.map(|it| it.id);
            let works = is_its_seat && own.answers() && self.etcds[MAIN].hears_leader(own, &self.hosts);
            return Sync { reached: node.state.milestone(true, works), ..Sync::default() };
        }
        let rendered = node.keepers.iter().map(|it| (it.component, hosts::sockets(node.host, it.component))).collect();
        Sync { posts: node.state.reports(&rendered, &node.findings), ..Sync::default() }
    }

    fn has_contact(&self, node: &Node) -> bool {
        self.nodes.iter().flatten().map(|other| &**other).chain([node]).any(|other| {
            self.agent_runs(other)
                && self.hosts.linked(node.host, other.host)
                && self.roster.members.get(&other.state.id).is_some_and(|member| member.phase.serves())
                && self.reaches_roster(other)
        })
    }

    fn take_word(&mut self, key: Sha256, word: &Sync) -> Result<Heard, Harm> {
        let Ok(member) = admission::member_with(&self.roster, key) else { return Ok(Heard::Out) };
        let (id, host) = (member.id.clone(), hosts::of(member));
        let is_news = |(component, report): (&Component, &Report)| {
            member.posts.get(component).is_none_or(|post| post.claim != report.claim || post.tenure.id().is_none())
        };
        if word.reached.is_some() || word.posts.iter().flatten().any(is_news) {
            let mut roster = (*self.roster).clone();
            admission::sync(&mut roster, key, word, &self.config).unwrap();
            word.posts.iter().for_each(|it| seating::hear(&mut roster, &id, it, &self.policy, self.hosts.unix_time()));
            if roster.members[&id] != self.roster.members[&id] {
                self.write_roster(roster)?;
                note!(self, "{} reports, and is {}", hosts::name(host), self.describe(host));
            }
        }
        Ok(Heard::Share(Box::new(self.roster.share_of(&self.roster.members[&id]))))
    }

    fn hear(&mut self, node: &mut Node, heard: &Heard) {
        if !self.keeps(Safeguard::NewestShare) {
            node.state.share = None;
        }
        node.state.hear(heard);
        node.render_pool();
        self.events += 1;
    }

    pub fn describe(&self, host: usize) -> String {
        let Some(member) = self.member_on(host) else { return "no member".into() };
        let posts =
            member.posts.iter().map(|(name, post)| format!("; {name} {:?}, claims {:?}", post.tenure, post.claim));
        format!("{:?}{}", member.phase, posts.collect::<String>()).replace('"', "")
    }
}
