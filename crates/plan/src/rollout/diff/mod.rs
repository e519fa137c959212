//! What differs on a node between two configs. Nothing that it gives out holds a secret, unless that is asked for.

mod lines;
pub mod summary;
#[cfg(test)]
pub(crate) mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use evenkeel_api::{
    assets::{Asset, AssetSet},
    membership::{Identity, Role},
};
use evenkeel_config::{Component, Config, Node, Problem};
use evenkeel_pki::Secrets;
use serde::Serialize;

pub use self::lines::of_configs;
use crate::components::render::{self, ProcessSpec, Rendered, preview::Side};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Secrecy {
    Hide,
    Show,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Difference {
    /// The components that restart, start or stop, with their flags and variables that change.
    pub restarts: BTreeMap<Component, Vec<String>>,
    /// Those of `restarts` that do not run before the change, and those that do not run after it.
    pub starts: Vec<Component>,
    pub stops: Vec<Component>,
    /// The files that are written.
    pub files: BTreeMap<PathBuf, Vec<String>>,
    pub deletes: Vec<PathBuf>,
    /// The certificates that are issued again.
    pub certificates: Vec<String>,
}

fn placeholder_keys() -> Result<Secrets, Vec<Problem>> {
    Secrets::generate(0).map_err(|error| vec![Problem::new("", error.to_string())])
}

/// Both sides have the same keys, so that only the configs tell them apart.
fn render_both([old, new]: [Side; 2], identity: &Identity, role: Role) -> Result<[Rendered; 2], Vec<Problem>> {
    let mut secrets = placeholder_keys()?;
    let mut moved = identity.clone();
    let [was, is] = [old, new].map(|side| side.node().and_then(|node| node.address));
    if let Some(address) = is.filter(|_| is != was) {
        moved.address = address;
    }
    let [was, is] = [old, new].map(|side| side.node().and_then(|node| node.secondary_address));
    if is.is_some() && is != was {
        moved.secondary_address = is;
    }
    Ok([
        render::preview_with(old, identity, role, &mut secrets)?,
        render::preview_with(new, &moved, role, &mut secrets)?,
    ])
}

fn changed<'a, K: Ord, V>(
    old: &'a BTreeMap<K, V>,
    new: &'a BTreeMap<K, V>,
    is_same: impl Fn(&V, &V) -> bool,
) -> Vec<&'a K> {
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    let is_unchanged = |key: &K| matches!((old.get(key), new.get(key)), (Some(was), Some(is)) if is_same(was, is));
    keys.into_iter().filter(|key| !is_unchanged(key)).collect()
}

fn restarts([old, new]: &[Rendered; 2]) -> Vec<Component> {
    let reissued = changed(&old.certificate_specs, &new.certificate_specs, PartialEq::eq);
    let is_same = |was: &ProcessSpec, is: &ProcessSpec| {
        (&was.fingerprint, &was.restarts_with) == (&is.fingerprint, &is.restarts_with)
            && !reissued.iter().any(|name| is.restarts_with.contains(&name.as_str()))
    };
    let all = changed(&old.processes, &new.processes, is_same).into_iter().copied();
    // A preview has auxiliary members on every controller. Where there really are some, they go with the main one.
    all.filter(|component| !Component::AUXILIARIES.contains(component)).collect()
}

pub fn restarted(old: Side, new: Side, identity: &Identity, role: Role) -> Result<Vec<Component>, Vec<Problem>> {
    Ok(restarts(&render_both([old, new], identity, role)?))
}

pub fn between(
    old: Side,
    new: Side,
    identity: &Identity,
    role: Role,
    secrecy: Secrecy,
) -> Result<Difference, Vec<Problem>> {
    let real = render_both([old, new], identity, role)?;
    // What is shown comes from configs that never had the secrets.
    let hidden = match secrecy {
        Secrecy::Hide => {
            let configs = [old, new].map(|side| without_secrets(side.config));
            let sides = [Side { config: &configs[0], ..old }, Side { config: &configs[1], ..new }];
            Some(render_both(sides, identity, role).unwrap_or_default())
        }
        Secrecy::Show => None,
    };
    let shown = hidden.as_ref().unwrap_or(&real);
    let [before, after] = &real;
    let mut difference = Difference::default();
    for component in restarts(&real) {
        let [real, shown] =
            [&real, shown].map(|both| both.each_ref().map(|rendered| rendered.processes.get(&component)));
        match real {
            [None, _] => difference.starts.push(component),
            [_, None] => difference.stops.push(component),
            _ => {}
        }
        difference.restarts.insert(component, lines::of_process(real, shown, secrecy));
    }
    let files = changed(&before.files, &after.files, |was, is| (&was.content, was.mode) == (&is.content, is.mode));
    let mut defaults: [Rendered; 2] = Default::default();
    if !files.is_empty() {
        defaults = [render_defaults(old, identity, role)?, render_defaults(new, identity, role)?];
    }
    for path in files {
        if after.files.contains_key(path) {
            let [real, shown, defaults] =
                [&real, shown, &defaults].map(|both| both.each_ref().map(|rendered| rendered.files.get(path)));
            difference.files.insert(path.clone(), lines::of_file(path, real, shown, defaults));
        } else {
            difference.deletes.push(path.clone());
        }
    }
    let reissued = changed(&before.certificate_specs, &after.certificate_specs, PartialEq::eq).into_iter();
    difference.certificates = reissued.filter(|name| after.certificate_specs.contains_key(*name)).cloned().collect();
    Ok(difference)
}

fn without_secrets(config: &Config) -> Config {
    let mut config = config.hidden().unwrap_or_default();
    config.cluster.certificates.cas.clear();
    config.cluster.keys = Default::default();
    config
}

/// The node with the same binaries and directories, and no other setting.
fn render_defaults(side: Side, identity: &Identity, role: Role) -> Result<Rendered, Vec<Problem>> {
    let paths = side.node().map(|node| node.paths.clone()).unwrap_or_default();
    let config = Config { nodes: vec![Node { paths, ..Node::default() }], ..Config::default() };
    render::preview_with(Side::alone(&config, side.assets), identity, role, &mut placeholder_keys()?)
}

pub fn of_binaries(old: &AssetSet, new: &AssetSet) -> Vec<String> {
    let [old, new] = [old, new].map(|set| BTreeMap::from_iter(set.files()));
    let describe = |name: &&str| match (old.get(name), new.get(name)) {
        (Some(was), Some(is)) if was.version == is.version => format!("{name}: another build of {}", is.version),
        (was, is) => {
            let [was, is] = [was, is].map(|asset| asset.map_or("-".into(), |asset: &&Asset| asset.version.to_string()));
            format!("{name}: {was} -> {is}")
        }
    };
    changed(&old, &new, |was, is| was.sha256 == is.sha256).into_iter().map(describe).collect()
}
