//! What differs on a node between two configs. Nothing that it gives out holds a secret.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use evenkeel_config::{Addon, Component, Config, Node, Problem};
use evenkeel_pki::Secrets;
use serde::Serialize;
use similar::{ChangeTag, TextDiff};

use crate::{
    assets::{Asset, AssetSet},
    identity::Identity,
    node_state::Generation,
    render::{self, ProcessSpec, Rendered},
    roster::Role,
};

const A_SECRET: &str = "~ a secret changes";

/// A node's config and programs.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub config: &'a Config,
    pub document: Option<usize>,
    pub assets: Option<&'a AssetSet>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Difference {
    /// The components that restart, start or stop, with their flags and variables that change.
    pub restarts: BTreeMap<Component, Vec<String>>,
    pub files: BTreeMap<PathBuf, Vec<String>>,
    /// The leaves that are issued again.
    pub certificates: Vec<String>,
}

impl<'a> Side<'a> {
    pub fn of(generation: &'a Generation) -> Self {
        Self { config: &generation.config, document: generation.document, assets: generation.assets.as_ref() }
    }

    /// For a config whose first document is the node's.
    pub fn alone(config: &'a Config, assets: Option<&'a AssetSet>) -> Self {
        Self { config, document: Some(0), assets }
    }

    pub fn node(self) -> Option<&'a Node> {
        self.config.nodes.get(self.document?)
    }
}

/// Both sides have the same keys, so that only the configs tell them apart.
fn render_both(sides: [Side; 2], identity: &Identity, role: Role) -> Result<[Rendered; 2], Vec<Problem>> {
    let mut secrets = Secrets::generate(0).map_err(|error| vec![Problem::new("", error.to_string())])?;
    let [old, new] = sides.map(|side| render::preview_with(side, identity, role, &mut secrets));
    Ok([old?, new?])
}

fn changed<'a, K: Ord, V>(
    old: &'a BTreeMap<K, V>,
    new: &'a BTreeMap<K, V>,
    is_same: impl Fn(&V, &V) -> bool,
) -> Vec<&'a K> {
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    keys.into_iter().filter(|key| !old.get(key).zip(new.get(key)).is_some_and(|(was, is)| is_same(was, is))).collect()
}

fn restarts([old, new]: &[Rendered; 2]) -> Vec<Component> {
    let leaves = changed(&old.leaves, &new.leaves, PartialEq::eq);
    let is_same = |was: &ProcessSpec, is: &ProcessSpec| {
        (&was.fingerprint, &was.restarts_with) == (&is.fingerprint, &is.restarts_with)
            && !leaves.iter().any(|leaf| is.restarts_with.contains(&leaf.as_str()))
    };
    let all = changed(&old.processes, &new.processes, is_same).into_iter().copied();
    // A preview has auxiliary members on every controller. Where there really are some, they go with the main one.
    all.filter(|component| !Component::AUXILIARIES.contains(component)).collect()
}

pub fn restarted(old: Side, new: Side, identity: &Identity, role: Role) -> Result<Vec<Component>, Vec<Problem>> {
    Ok(restarts(&render_both([old, new], identity, role)?))
}

pub fn between(old: Side, new: Side, identity: &Identity, role: Role) -> Result<Difference, Vec<Problem>> {
    let real = render_both([old, new], identity, role)?;
    // What is shown comes from configs that never had the secrets.
    let [hidden_old, hidden_new] = [old, new].map(|side| {
        let mut config = side.config.hidden().unwrap_or_default();
        config.cluster.certificates.authorities.clear();
        config.cluster.keys = Default::default();
        config
    });
    let hidden = [Side { config: &hidden_old, ..old }, Side { config: &hidden_new, ..new }];
    let shown = render_both(hidden, identity, role).unwrap_or_default();
    let of_process = |component: Component| {
        let [real, shown] =
            [&real, &shown].map(|both| both.each_ref().map(|it| settings(it.processes.get(&component))));
        let mut lines = changed_lines(&shown[0], &shown[1], 0);
        lines.extend((lines.is_empty() && real[0] != real[1]).then(|| A_SECRET.into()));
        (component, lines)
    };
    let of_file = |path: &PathBuf| {
        let [was, is] = shown.each_ref().map(|it| it.files.get(path).map_or("", |file| &file.content));
        let is_credential = path.parent().is_some_and(|folder| folder.ends_with("pki"));
        let lines = if was == is { vec![A_SECRET.into()] } else { changed_lines(was, is, 1) };
        (path.clone(), if is_credential { Vec::new() } else { lines })
    };
    let files = changed(&real[0].files, &real[1].files, |was, is| was.content == is.content);
    Ok(Difference {
        restarts: restarts(&real).into_iter().map(of_process).collect(),
        files: files.into_iter().map(of_file).collect(),
        certificates: changed(&real[0].leaves, &real[1].leaves, PartialEq::eq).into_iter().cloned().collect(),
    })
}

fn settings(process: Option<&ProcessSpec>) -> String {
    let variables = process.iter().flat_map(|it| &it.env).map(|(name, value)| format!("{name}={value}\n"));
    process.iter().flat_map(|it| &it.args).map(|flag| format!("{flag}\n")).chain(variables).collect()
}

pub fn of_configs(old: &Config, new: &Config) -> Vec<String> {
    let [was, is] = [old, new].map(|config| config.show().unwrap_or_default());
    let mut lines = changed_lines(&was, &is, 2);
    let content = |addon: &Addon| (addon.packed_chart.clone(), addon.packed_manifests.clone(), addon.manifests.clone());
    let kept = old.cluster.addons.iter().filter_map(|(name, was)| Some((name, was, new.cluster.addons.get(name)?)));
    let repacked = kept.filter(|(_, was, is)| content(was) != content(is));
    lines.extend(repacked.map(|(name, ..)| format!("~ the content of the add-on {name} changes")));
    if lines.is_empty() && old != new { vec![A_SECRET.into()] } else { lines }
}

pub fn of_programs(old: &AssetSet, new: &AssetSet) -> Vec<String> {
    let [old, new] = [old, new].map(|set| BTreeMap::from_iter(set.files()));
    let describe = |name: &&str| match (old.get(name), new.get(name)) {
        (Some(was), Some(is)) if was.version == is.version => format!("{name}: another build of {}", is.version),
        (was, is) => {
            let [was, is] = [was, is].map(|it| it.map_or("-".into(), |asset: &&Asset| asset.version.to_string()));
            format!("{name}: {was} -> {is}")
        }
    };
    changed(&old, &new, |was, is| was.sha256 == is.sha256).into_iter().map(describe).collect()
}

fn changed_lines(old: &str, new: &str, context: usize) -> Vec<String> {
    let diff = TextDiff::from_lines(old, new);
    let groups = diff.grouped_ops(context);
    let line = |change: similar::Change<&str>| {
        let sign = match change.tag() {
            ChangeTag::Delete => '-',
            ChangeTag::Insert => '+',
            ChangeTag::Equal => ' ',
        };
        format!("{sign} {}", change.value().trim_end())
    };
    groups.iter().flatten().flat_map(|operation| diff.iter_changes(operation)).map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_a_controller(old: &str, new: &str) -> Difference {
        let [old, new] = [old, new].map(|text| {
            evenkeel_config::load("c.yaml", text.as_bytes(), &|_| Err(std::io::ErrorKind::NotFound.into()))
                .unwrap()
                .config
        });
        let identity = Identity { name: "n1".into(), address: [192, 0, 2, 1].into() };
        between(Side::alone(&old, None), Side::alone(&new, None), &identity, Role::Controller).unwrap()
    }

    #[test]
    fn a_flag_restarts_its_component_alone_and_a_name_only_issues_a_certificate() {
        let flag = on_a_controller("kind: Cluster", "components: {kube-scheduler: {args: {--v: 2}}}");
        assert_eq!(flag.restarts, [(Component::KubeScheduler, vec!["+ --v=2".to_owned()])].into());
        assert!(flag.files.is_empty() && flag.certificates.is_empty());
        let name = on_a_controller("kind: Cluster", "api: {extraNames: [k8s.example.test]}");
        assert_eq!(name, Difference { certificates: vec!["kube-apiserver".into()], ..Difference::default() });
    }

    #[test]
    fn a_secret_that_changes_is_named_and_never_shown() {
        let config = |secret: &str| {
            format!(
                "registries: {{r.test: {{username: me, password: {secret}}}}}
components: {{kubelet: {{env: {{API_TOKEN: {secret}}}}}}}"
            )
        };
        let changed = on_a_controller(&config("hunter2"), &config("hunter3"));
        assert_eq!(changed.restarts[&Component::Kubelet], [A_SECRET]);
        assert!(changed.files.values().any(|lines| *lines == [A_SECRET]), "{changed:?}");
        let shown = format!("{changed:?}{:?}", on_a_controller("kind: Cluster", &config("hunter3")));
        assert!(!shown.contains("hunter") && !shown.contains("bWU6aHVudGVy"), "{shown}");
    }
}
