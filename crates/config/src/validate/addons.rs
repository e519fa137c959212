//! Each add-on has one source, and their dependencies can be met.

use std::time::Duration;

use url::Url;

use super::names;
use crate::{
    Addon, BUILT_IN_ADDONS, Cluster, Packed, Provider, graph,
    hidden::PLACEHOLDER,
    manifest,
    report::{Report, suggest},
};

/// Helm's limit for the name of a release.
const LONGEST_NAME: usize = 53;
const MAX_SUGGESTIONS: usize = 10;

pub fn check(cluster: &Cluster, report: &mut Report) {
    for (name, addon) in &cluster.addons {
        let at = format!("addons.{name}");
        if !names::is_dns_label(name) || name.len() > LONGEST_NAME {
            let hint = format!("use at most {LONGEST_NAME} lower-case letters, digits and `-`");
            report.refuse(&at, names::is_not(name, "an add-on's name"), hint);
        }
        if let Some(namespace) = addon.namespace.as_ref().filter(|namespace| !names::is_dns_label(namespace)) {
            report.refuse(&format!("{at}.namespace"), names::is_not(namespace, "a namespace"), names::DNS_RULE);
        }
        if addon.timeout.0 < Duration::from_secs(1) {
            report.refuse(&format!("{at}.timeout"), "nothing becomes ready that soon", "give 1s or more");
        }
        if !report.has_refused(&at) {
            source(name, addon, &at, report);
        }
    }
    dependencies(cluster, report);
    let has_own = cluster.addons.iter().any(|(name, addon)| addon.enabled && !BUILT_IN_ADDONS.contains(&&**name));
    if cluster.network.provider == Provider::None && has_own && !cluster.has_network_addon() {
        let hint = "if one is the CNI, give it `providesNetwork: true`, so that `up` waits for the pod network";
        report.warn("addons", "no add-on provides the pod network", hint);
    }
}

fn source(name: &str, addon: &Addon, at: &str, report: &mut Report) {
    let given = [addon.chart.is_some(), addon.packed_chart.is_some(), addon.manifests.is_some()];
    let more = [addon.packed_manifests.is_some(), addon.manifests_url.is_some()];
    let count = given.into_iter().chain(more).filter(|is_given| *is_given).count();
    let one_of = "give one of chart, chartFrom, chartFiles, manifests, manifestsFrom and manifestsURL";
    match count {
        _ if BUILT_IN_ADDONS.contains(&name) && (count > 0 || addon.namespace.is_some()) => {
            let hint = "to bring your own, set `enabled: false` here and give yours another name";
            report.refuse(at, "this add-on is built in, with its chart and its namespace", hint);
        }
        0 if addon.enabled && !BUILT_IN_ADDONS.contains(&name) => {
            report.refuse(at, "it has nothing to install", one_of)
        }
        0 | 1 => {}
        _ => report.refuse(at, "it has several sources", one_of),
    }
    if addon.has_manifests() && !addon.values.is_empty() {
        report.refuse(&format!("{at}.values"), "manifests take no values", "remove them, or make it a chart");
    }
    match addon.manifests.as_deref().filter(|text| *text != PLACEHOLDER).map(manifest::objects) {
        Some(Err(why)) => {
            report.refuse(&format!("{at}.manifests"), why, "write Kubernetes objects, with `---` between")
        }
        Some(Ok(none)) if none.is_empty() => report.refuse(&format!("{at}.manifests"), "there is no object", one_of),
        _ => {}
    }
    for (key, packed) in [("packedChart", &addon.packed_chart), ("packedManifests", &addon.packed_manifests)] {
        let inline =
            packed.as_ref().filter(|packed| packed.as_str() != PLACEHOLDER && packed.stored_digest().is_none());
        if let Some(Err(why)) = inline.map(Packed::unpacked) {
            report.refuse(&format!("{at}.{key}"), why, "use chartFrom or manifestsFrom");
        }
    }
    manifests_url(addon, at, report);
    remote(addon, at, report);
}

fn manifests_url(addon: &Addon, at: &str, report: &mut Report) {
    let path = format!("{at}.manifestsURL");
    match (&addon.manifests_url, addon.sha256) {
        (Some(url), _) if !["http", "https"].contains(&url.scheme()) => {
            report.refuse(&path, "this is not an HTTP URL", "start it with https:// or http://");
        }
        (Some(_), None) => {
            let hint = format!("give it as {at}.sha256; `curl -fL URL | sha256sum` prints it");
            report.refuse(&path, "a URL needs the digest of its file", hint);
        }
        (None, Some(_)) => {
            report.refuse(&format!("{at}.sha256"), "`sha256` is for a `manifestsURL`", "give that, or remove it");
        }
        _ => {}
    }
}

fn remote(addon: &Addon, at: &str, report: &mut Report) {
    let mut refuse = |key: &str, message: &str, hint: &str| report.refuse(&format!("{at}.{key}"), message, hint);
    let Some(chart) = &addon.chart else {
        if addon.repository.is_some() || addon.version.is_some() {
            refuse("chart", "`repository` and `version` are for a `chart`", "name it, or remove them");
        }
        return;
    };
    let (key, url) = match &addon.repository {
        Some(_) if !names::is_label_value(chart) || chart.is_empty() => {
            return refuse("chart", &names::is_not(chart, "a chart's name"), "give the name alone, or no `repository`");
        }
        Some(repository) => ("repository", Some(repository.clone())),
        None => ("chart", Url::parse(chart).ok()),
    };
    let Some(url) = url.filter(|url| url.has_host() && ["http", "https", "oci"].contains(&url.scheme())) else {
        let hint = "give a `repository`, or an oci:// or https:// URL; a directory or file goes under `chartFrom`";
        return refuse(key, "this does not say where the chart is", hint);
    };
    if !url.username().is_empty() || url.password().is_some() {
        refuse(key, "the URL cannot hold credentials", "give `username` and `password` under its host in `registries`");
    }
    let is_pinned_by_url = addon.repository.is_none() && (url.scheme() != "oci" || url.path().contains([':', '@']));
    let is_exact = |version: &String| {
        version.matches('.').count() >= 2
            && version.starts_with(|c: char| c.is_ascii_digit() || c == 'v')
            && version.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
    };
    if !addon.version.as_ref().map_or(is_pinned_by_url, is_exact) {
        refuse(
            "version",
            "a chart needs an exact version, so that every controller gets the same",
            "write it as 1.2.3",
        );
    }
}

fn dependencies(cluster: &Cluster, report: &mut Report) {
    let names: Vec<_> = cluster.addons.keys().map(String::as_str).collect();
    let known: Vec<_> = names.iter().copied().chain(BUILT_IN_ADDONS).collect();
    let mut needs = Vec::new();
    for (name, addon) in &cluster.addons {
        let at = format!("addons.{name}.dependsOn");
        for other in &addon.depends_on {
            if !cluster.addons.contains_key(other) && !BUILT_IN_ADDONS.contains(&other.as_str()) {
                // Each suggestion compares the name with all others.
                let may_suggest = report.problems.len() < MAX_SUGGESTIONS;
                let hint = if may_suggest { suggest(other, &known) } else { "add it, or correct its name".into() };
                report.refuse(&at, format!("there is no add-on `{}`", other.escape_debug()), hint);
            } else if addon.enabled && !cluster.has_addon(other) {
                report.refuse(&at, format!("`{other}` is turned off"), "turn it on, or this one off too");
            }
        }
        needs.push(addon.depends_on.iter().filter_map(|other| names.binary_search(&other.as_str()).ok()).collect());
    }
    let (_, cycles) = graph::order(&needs);
    for index in cycles.into_iter().flatten() {
        let at = format!("addons.{}.dependsOn", names[index]);
        report.refuse(&at, "it depends on itself, directly or through others", "take one dependency out of the circle");
    }
}
