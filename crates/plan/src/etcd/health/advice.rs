//! What to tell the operator when no rebuild is possible.

use std::collections::BTreeSet;

use evenkeel_api::diagnosis::Diagnosis;

use super::{Check, Condition, Obstacle, Settings};

pub(super) fn advise(
    check: &Check,
    condition: Condition,
    lacks_quorum: bool,
    has_room: bool,
    settings: &Settings,
) -> Option<Diagnosis> {
    let is_alone = check.others.is_empty();
    let advice = |message: String, hint: String| Some(Diagnosis::new(message).hint(hint));
    match condition {
        Condition::Broken(cause) if is_alone => advice(
            format!("the only member cannot be rebuilt: {cause}; nothing was touched"),
            format!("put its data directory back if you can; otherwise {}", restore(settings)),
        ),
        Condition::Broken(cause) if lacks_quorum => advice(
            format!("{cause}, and without a quorum it cannot be rebuilt; nothing was touched"),
            recovery_hint(check, false, settings),
        ),
        Condition::Broken(cause) if !settings.repair.rebuild => advice(
            format!("{cause}, and rebuilds are turned off"),
            "set etcd.repair.rebuild to true to have it rebuilt".into(),
        ),
        Condition::CutOff | Condition::Vacant if lacks_quorum && !is_alone => {
            let is_sound = condition == Condition::CutOff && check.local_member.serves();
            advice("no member in reach knows a leader".into(), recovery_hint(check, is_sound, settings))
        }
        // etcd serves no client before its first quorum.
        Condition::Starting
            if lacks_quorum && !is_alone && check.process.pid.is_some() && check.local_member.serves() =>
        {
            advice("it has found no quorum since it started".into(), recovery_hint(check, true, settings))
        }
        Condition::Disputed => advice(
            "the members' data differs, and no majority shows which is right; nothing was touched".into(),
            format!(
                "turn the other controllers off and run `evenkeel etcd recover` on the one whose data you trust, or {}",
                restore(settings)
            ),
        ),
        Condition::Failing(Obstacle::FullDisk) => advice(
            "its disk is full, which a rebuild would not cure".into(),
            "make room on the disk of its data directory, and it starts by itself".into(),
        ),
        Condition::Vacant if !has_room => advice(
            "its disk has no room for a new copy of the database".into(),
            "make room on the disk of its data directory, and it is rebuilt by itself".into(),
        ),
        _ => None,
    }
}

/// The survivor is the member that knows of the most committed writes.
fn recovery_hint(check: &Check, is_sound: bool, settings: &Settings) -> String {
    let own = if is_sound { check.answer.as_ref().map(|answer| (answer, settings.node)) } else { None };
    let others = check.others.iter().filter(|other| !other.is_broken && !other.is_auxiliary);
    let others = others.filter_map(|other| Some((other.answer.as_ref()?, other.node.as_str())));
    let survivor = others.chain(own).max_by_key(|(answer, node)| (answer.committed, *node));
    let last_resort = match survivor {
        Some((_, node)) => format!("run `evenkeel etcd recover` on {node}"),
        None if is_sound => format!("run `evenkeel etcd recover` on {}", settings.node),
        // `recover` keeps the writes that a backup lacks, and a silent member may be sound and waiting for a quorum.
        None => format!(
            "run `evenkeel etcd recover` on a controller whose `evenkeel status` names it; if none does, {}",
            restore(settings)
        ),
    };
    let silent = check.others.iter().filter(|other| other.answer.is_none()).map(|other| other.node.as_str());
    match Vec::from_iter(silent.collect::<BTreeSet<_>>()).join(" and ") {
        silent if silent.is_empty() => last_resort,
        silent => format!("bring etcd on {silent} back; if that cannot be done, {last_resort}"),
    }
}

fn restore(settings: &Settings) -> String {
    match settings.backup {
        Some(file) => format!("run `evenkeel etcd restore {}`", file.display()),
        None => "run `evenkeel etcd restore FILE` with a backup, of which this node has none".into(),
    }
}
