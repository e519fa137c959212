//! The loop's part in finding the drop-in with which containerd does not start.

use evenkeel_config::Component;
use evenkeel_host::containerd;
use evenkeel_plan::{
    components::drop_ins::{self, ObservedContainerd},
    host::containerd::DropInState,
    node::stages::NodeProgress,
};
use tracing::warn;

use super::{NodeLoop, wanted};

impl NodeLoop {
    /// Returns whether containerd has just failed and gets another try with fewer drop-ins. That failure then counts
    /// against no command and no generation.
    pub(super) fn test_drop_ins(&mut self, progress: &NodeProgress) -> bool {
        let Some(applied) = &self.local.applied else { return false };
        let found = &applied.platform.containerd.drop_ins;
        if found.is_empty() || !self.local.is_current() {
            return false;
        }
        for (component, field) in self.supervisor.unknown_fields(&wanted(&self.local)) {
            if component == Component::Containerd {
                self.ignored_fields.extend(drop_ins::sources_of(&field, found));
            }
        }
        if self.local.node.cluster.is_in_maintenance() {
            return false;
        }
        let Some(component) = self.observe_components(progress).remove(&Component::Containerd) else { return false };
        let history = self.supervisor.history(Component::Containerd);
        let observed = ObservedContainerd {
            component: &component,
            running_for: self.supervisor.started_at(Component::Containerd).map(|start| start.elapsed()),
            exits: history.exits,
            last_exit: history.last_exit.as_ref().map(|(exit, log)| (*exit, &**log)),
            is_changing: self.local.node.generations.is_unconfirmed(),
        };
        let states = drop_ins::next_states(found, &observed);
        if found.iter().map(|drop_in| &drop_in.state).eq(&states) {
            return false;
        }
        match containerd::save_states(found, &states) {
            Ok(true) => self.schedule.request_refresh(),
            Ok(false) => return false,
            Err(error) => {
                self.local.note_error(&error);
                return false;
            }
        }
        for (drop_in, state) in found.iter().zip(&states) {
            if let DropInState::Broken(why) = state
                && drop_in.state != *state
            {
                warn!("containerd does not start with {}, which is left out: {why}", drop_in.path.display());
            }
        }
        observed.failure().is_some()
    }
}
