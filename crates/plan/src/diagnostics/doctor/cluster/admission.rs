//! Webhooks, policies, quotas and labels that keep objects from being created.

use std::collections::BTreeMap;

use super::{
    ClusterObjects,
    dry_runs::{Refusal, Subject},
    views::{Webhook, WebhookConfiguration},
};
use crate::diagnostics::doctor::{Kind, NodeSymptom, Topic, failure, listed, unmeasured};

const VALIDATING: &str = "ValidatingWebhookConfiguration";
const MUTATING: &str = "MutatingWebhookConfiguration";

/// An object that refuses others.
struct Blocker {
    /// Such as "the ResourceQuota default/pods".
    object: String,
    /// How the API server's errors name it.
    name: String,
    why: String,
    fix: String,
    backend: Option<String>,
    /// It refuses because it is broken, and not because it is meant to.
    is_broken: bool,
}

pub(super) fn judge(objects: &ClusterObjects) -> Vec<NodeSymptom> {
    let mut refused: BTreeMap<String, (Blocker, Vec<Subject>)> = BTreeMap::new();
    let mut refusals: Vec<_> = objects.refusals.iter().collect();
    refusals.sort_by_key(|refusal| &refusal.subject);
    let mut unexplained = Vec::new();
    for refusal in refusals.into_iter().filter(|refusal| !has_met_a_changing_namespace(refusal)) {
        let Some(blocker) = blocker_of(refusal, objects) else {
            unexplained.push(refusal);
            continue;
        };
        let (_, subjects) = refused.entry(blocker.object.clone()).or_insert((blocker, Vec::new()));
        if !subjects.contains(&refusal.subject) {
            subjects.push(refusal.subject.clone());
        }
    }
    let mut symptoms = Vec::new();
    if let Some(Refusal { subject, message, .. }) = unexplained.first() {
        let what = describe(std::slice::from_ref(subject));
        let count = unexplained.len();
        symptoms.push(unmeasured(&format!("{count} of the dry runs got no verdict, the first for {what}: {message}")));
    }
    // Admission stops at the first webhook that fails, and the dry runs try only a few kinds of object.
    for (kind, configuration) in configurations(objects) {
        let has_no_backend = |webhook: &&Webhook| {
            let service = webhook.client_config.service.as_ref();
            webhook.failure_policy != "Ignore"
                && service.is_some_and(|service| objects.missing_backend(service).is_some())
        };
        let dead = configuration.webhooks.iter().filter(has_no_backend).filter(|webhook| !webhook.rules.is_empty());
        let Some(webhook) = dead.min_by_key(|webhook| !blocks_built_in_kind(webhook)) else { continue };
        let blocker = broken_webhook(kind, configuration, webhook, "", objects);
        if !refused.contains_key(&blocker.object) {
            let resources = Vec::from_iter(webhook.rules.iter().flat_map(|rule| rule.resources.clone()));
            let what = format!("the requests that it matches, for {}", listed(&resources));
            symptoms.push(symptom(blocker, &what, false).failure_if(blocks_built_in_kind(webhook)));
        }
    }
    for (blocker, subjects) in refused.into_values() {
        let is_wanted = |subject: &Subject| matches!(subject, Subject::Probe | Subject::Workload(_));
        let is_failure = blocker.is_broken || subjects.iter().any(is_wanted);
        let refuses_probe = subjects.contains(&Subject::Probe);
        symptoms.push(symptom(blocker, &describe(&subjects), refuses_probe).failure_if(is_failure));
    }
    symptoms
}

/// A namespace can go after it was listed, and a new one gets its service account a moment late.
fn has_met_a_changing_namespace(Refusal { subject, namespace, message, .. }: &Refusal) -> bool {
    let lacks_account = message.contains(r#"serviceaccount "default" not found"#);
    message.contains("being terminated")
        || message.contains(&format!("namespaces \"{namespace}\" not found"))
        || (lacks_account && matches!(subject, Subject::PlainPod(_)))
}

fn symptom(blocker: Blocker, what: &str, refuses_probe: bool) -> NodeSymptom {
    let Blocker { object, name, why, fix, backend, .. } = blocker;
    let kind = Kind::Blocker { backend, names: vec![name], refuses_probe };
    failure(Topic::Cluster, format!("{object} refuses {what}: {why}"), fix).of(kind)
}

fn describe(subjects: &[Subject]) -> String {
    let mut parts = Vec::new();
    let mut workloads = Vec::new();
    let mut namespaces = Vec::new();
    for subject in subjects {
        match subject {
            Subject::Probe => parts.push("the probe pod in kube-system".into()),
            Subject::Namespace => parts.push("new namespaces".into()),
            Subject::Workload(workload) => workloads.push(workload.clone()),
            Subject::PlainPod(namespace) => namespaces.push(namespace.clone()),
        }
    }
    if !workloads.is_empty() {
        parts.push(format!("the pods of {}", listed(&workloads)));
    } else if !namespaces.is_empty() {
        parts.push(format!("a plain pod in {}", listed(&namespaces)));
    }
    parts.join(" and ")
}

fn configurations(objects: &ClusterObjects) -> impl Iterator<Item = (&'static str, &WebhookConfiguration)> {
    let mutating = objects.mutating_webhooks.iter().map(|configuration| (MUTATING, configuration));
    mutating.chain(objects.validating_webhooks.iter().map(|configuration| (VALIDATING, configuration)))
}

/// Whether it is called for each request about one of Kubernetes' own kinds. Any other webhook may match nothing.
fn blocks_built_in_kind(webhook: &Webhook) -> bool {
    let is_narrowed = !webhook.namespace_selector.is_empty()
        || !webhook.object_selector.is_empty()
        || !webhook.match_conditions.is_empty();
    let mut groups = webhook.rules.iter().flat_map(|rule| &rule.api_groups);
    !is_narrowed && groups.any(|group| !group.contains('.') || group.ends_with(".k8s.io"))
}

fn broken_webhook(
    kind: &str,
    configuration: &WebhookConfiguration,
    webhook: &Webhook,
    error: &str,
    objects: &ClusterObjects,
) -> Blocker {
    let service = webhook.client_config.service.as_ref();
    let missing = service.and_then(|service| objects.missing_backend(service));
    let repair = match missing {
        Some(_) => "bring its backend back",
        None if error.contains("x509") || error.contains("certificate") => {
            "give its caBundle the CA of its backend's certificate, or renew that certificate"
        }
        None => "repair its backend, or the way to it from the controllers",
    };
    let name = &configuration.metadata.name;
    Blocker {
        object: format!("the {kind} {name}"),
        name: format!("webhook \"{}\"", webhook.name),
        why: format!(
            "its webhook {} fails closed, and {}",
            webhook.name,
            missing.unwrap_or(format!("the call fails: {error}"))
        ),
        fix: format!("{repair}; if it is not needed, `evenkeel kubectl delete {} {name}`", kind.to_lowercase()),
        backend: service.map(ToString::to_string),
        is_broken: true,
    }
}

/// The text between `before` and the next of `ends`.
fn quoted<'a>(message: &'a str, before: &str, ends: &[char]) -> Option<&'a str> {
    message.split_once(before)?.1.split(ends).next()
}

/// The object that the API server's message names.
fn blocker_of(refusal: &Refusal, objects: &ClusterObjects) -> Option<Blocker> {
    let Refusal { subject, namespace, code, message } = refusal;
    // What comes before names the dry run's own pod.
    let why = message.split_once(" is forbidden: ").map_or(message.as_str(), |(_, why)| why);
    let meant = |object: String, name: &str, fix: String| {
        Some(Blocker { object, name: name.into(), why: why.into(), fix, backend: None, is_broken: false })
    };
    let change =
        |kind: &str, name: &str| format!("if that is not meant, `evenkeel kubectl edit {kind} {name}`, or delete it");
    if let Some(name) = quoted(why, "webhook \"", &['"']) {
        let (kind, configuration, webhook) = named_webhook(name, objects)?;
        if !why.contains("denied the request") {
            let error = why.rsplit_once("\": ").map_or(why, |(_, error)| error);
            return Some(broken_webhook(kind, configuration, webhook, error, objects));
        }
        let object = &configuration.metadata.name;
        return meant(
            format!("the {kind} {object}"),
            &format!("webhook \"{name}\""),
            change(&kind.to_lowercase(), object),
        );
    }
    for (kind, before) in
        [("ValidatingAdmissionPolicy", "ValidatingAdmissionPolicy '"), ("MutatingAdmissionPolicy", "policy '")]
    {
        if let Some(name) = quoted(why, before, &['\'']) {
            return meant(format!("the {kind} {name}"), &format!("'{name}'"), change(&kind.to_lowercase(), name));
        }
    }
    if let Some(name) = quoted(why, " quota: ", &[',', ':']) {
        let fix = change("resourcequota", &format!("{name} -n {namespace}"));
        return meant(format!("the ResourceQuota {namespace}/{name}"), &format!("quota: {name}"), fix);
    }
    if let Some(sign) = [" usage per ", " ratio per "].into_iter().find(|sign| why.contains(sign)) {
        let ranges = objects.limit_ranges.iter().filter(|range| range.namespace.as_ref() == Some(namespace));
        let names = Vec::from_iter(ranges.map(|range| range.name.as_str()));
        let fix = change("limitrange", &format!("{} -n {namespace}", names.join(" ")));
        return meant(format!("the LimitRange {namespace}/{}", names.join(" or ")), sign, fix);
    }
    if why.contains("violates PodSecurity") {
        let label = "pod-security.kubernetes.io/enforce";
        let fix =
            format!("change the pods, or `evenkeel kubectl label --overwrite namespace {namespace} {label}=LEVEL`");
        return meant(format!("the Pod Security level of the namespace {namespace}"), "violates PodSecurity", fix);
    }
    // Such as for a service account or a PriorityClass that does not exist. Other codes are no verdict on the pod.
    let is_verdict = matches!(code, 403 | 422) && !why.contains("impersonate") && !why.contains("cannot create");
    match subject {
        Subject::Workload(workload) if is_verdict => {
            let fix = format!("create what is missing, or change the pod template of {workload}");
            meant(format!("admission in the namespace {namespace}"), why, fix)
        }
        _ => None,
    }
}

/// Several configurations can have a webhook of one name. One that has lost its backend is the likelier to fail.
fn named_webhook<'a>(
    name: &str,
    objects: &'a ClusterObjects,
) -> Option<(&'static str, &'a WebhookConfiguration, &'a Webhook)> {
    let all = configurations(objects).filter_map(|(kind, configuration)| {
        Some((kind, configuration, configuration.webhooks.iter().find(|webhook| webhook.name == name)?))
    });
    all.min_by_key(|(_, _, webhook)| {
        webhook.client_config.service.as_ref().and_then(|service| objects.missing_backend(service)).is_none()
    })
}
