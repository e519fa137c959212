//! One component while it is rendered: our defaults, and the operator's overrides on top of them.

use std::{
    collections::BTreeMap,
    fmt::Display,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use evenkeel_api::{
    assets::{Binary, binary_of},
    layout::SYSTEM_PATH,
};
use evenkeel_config::{Component, IpFamily, Overrides, Problem};
use evenkeel_pki::CertificateAuthority;
use ipnet::Ipv6Net;
use ring::digest::{Context, SHA256};
use serde_json::{Map, Value};

use super::{
    ClientEndpoint, Inputs, Probe, ProcessSpec, Rendered, Setting, comma_separated, credentials,
    overrides::{layers_of, merge, scalar},
};
use crate::host::checks::Port;

/// With a shorter lifetime, a renewal needs a restart: client-go moves its connections to a renewed certificate only
/// every five minutes, and a third of a certificate's life is left at renewal.
const SHORTEST_RELOADED_LIFETIME: Duration = Duration::from_secs(30 * 60);
/// Their heaps are collected twice as often as Go's default has it. The API server would pay for that in latency.
const LOW_GOGC: [Binary; 5] =
    [Binary::Containerd, Binary::KubeControllerManager, Binary::KubeScheduler, Binary::Kubelet, Binary::KubeProxy];

pub(super) struct Draft<'a> {
    pub component: Component,
    pub inputs: &'a Inputs<'a>,
    pub out: &'a mut Rendered,
    problems: &'a mut Vec<Problem>,
    layers: Vec<(String, Overrides)>,
    /// The operator's flags with the path of each. They win over `defaults`.
    overridden: BTreeMap<String, (String, Vec<String>)>,
    defaults: BTreeMap<String, String>,
    /// Flags that count only at the very first start, so that a change of them is no reason to restart.
    first_start: BTreeMap<String, String>,
    read_at_start: Context,
    client_certificates: Vec<&'static str>,
    /// The certificates that it never reloads.
    pub certificates_read_at_start: Vec<&'static str>,
    pub defers_renewal: bool,
    ports: Vec<Port>,
    own_files: Vec<String>,
}

impl<'a> Draft<'a> {
    pub fn new(
        component: Component,
        inputs: &'a Inputs,
        out: &'a mut Rendered,
        problems: &'a mut Vec<Problem>,
    ) -> Self {
        let mut draft = Self {
            component,
            inputs,
            out,
            problems,
            layers: layers_of(component, inputs.config, inputs.document),
            overridden: BTreeMap::new(),
            defaults: BTreeMap::new(),
            first_start: BTreeMap::new(),
            read_at_start: Context::new(&SHA256),
            client_certificates: Vec::new(),
            certificates_read_at_start: Vec::new(),
            defers_renewal: false,
            ports: Vec::new(),
            own_files: Vec::new(),
        };
        for (path, overrides) in draft.layers.clone() {
            draft.config_as_flags(&path, &overrides.config);
            for (flag, values) in &overrides.args {
                draft.overridden.insert(flag.clone(), (format!("{path}.args.{flag}"), values.0.clone()));
            }
        }
        draft
    }

    /// Four components have no config file, so their `config` is flags by another spelling.
    fn config_as_flags(&mut self, path: &str, config: &Map<String, Value>) {
        let files: &[(&str, &str)] = match self.component {
            Component::Balancer | Component::Etcd | Component::Auxiliary(_) | Component::KubeControllerManager => &[],
            Component::KubeApiserver => &super::apiserver::FILE_SECTIONS,
            _ => return,
        };
        for (key, value) in config.iter().filter(|(key, _)| files.iter().all(|(section, _)| section != key)) {
            let path = format!("{path}.config.{key}");
            let values = match value {
                Value::Null => Some(Vec::new()),
                Value::Array(items) => {
                    items.iter().map(scalar).collect::<Option<Vec<_>>>().map(|all| vec![all.join(",")])
                }
                other => scalar(other).map(|text| vec![text]),
            };
            match values {
                Some(values) => {
                    self.overridden.insert(format!("--{}", key.trim_start_matches('-')), (path, values));
                }
                None => {
                    let message = format!("{} has no config file, so this key becomes a flag", self.component.name());
                    self.problem(Problem::new(path, message).hint("give it a single value or a list of them"));
                }
            }
        }
    }

    pub fn problem(&mut self, problem: Problem) {
        self.problems.push(problem);
    }

    pub fn flag(&mut self, flag: &str, value: impl Display) {
        self.defaults.insert(flag.into(), value.to_string());
    }

    pub fn first_start_flag(&mut self, flag: &str, value: impl Display) {
        self.reserve_flag(flag, "it follows the cluster's controllers; remove it");
        self.first_start.insert(flag.into(), value.to_string());
    }

    pub fn path_flag(&mut self, flag: &str, path: impl AsRef<Path>) {
        self.flag(flag, path.as_ref().display());
    }

    /// The value that the operator gave to a flag. As in the components themselves, the last one counts.
    pub fn given(&self, flag: &str) -> Option<&str> {
        self.overridden.get(flag)?.1.last().map(String::as_str)
    }

    /// Keeps a safeguard in a list that the operator set, unless the flag `unless` names it.
    pub fn keep_in_list(&mut self, flag: &str, item: &str, unless: &str) {
        let names = |list: &str| list.split(',').any(|found| found.trim() == item);
        if self.overridden.get(unless).is_some_and(|(_, lists)| lists.iter().any(|list| names(list))) {
            self.defaults.remove(flag);
        } else if let Some((_, values)) = self.overridden.get_mut(flag)
            && !values.is_empty()
            && !values.iter().any(|list| names(list))
        {
            values.push(item.into());
        }
    }

    /// Each of the operator's flags, with its path in the config.
    pub fn given_flags(&self) -> Vec<(String, String)> {
        self.overridden.iter().map(|(flag, (path, _))| (flag.clone(), path.clone())).collect()
    }

    /// Where a flag was set, or would be.
    pub fn flag_path(&self, flag: &str) -> String {
        self.overridden.get(flag).map_or(format!("components.{}.args.{flag}", self.component), |(path, _)| path.clone())
    }

    /// Refuses a flag whose value the rest of the node depends on.
    pub fn reserve_flag(&mut self, flag: &str, instead: &str) {
        if self.overridden.contains_key(flag) {
            self.problem(Problem::new(self.flag_path(flag), "evenkeel depends on this flag's value").hint(instead));
        }
    }

    /// Refuses a key of the config file, given as a JSON pointer.
    pub fn reserve_key(&mut self, pointer: &str, instead: &str) {
        if let Some((path, _)) = self.given_key(pointer) {
            self.problem(Problem::new(path, "evenkeel depends on this key's value").hint(instead));
        }
    }

    /// What the operator set at a JSON pointer into `config`, and where.
    pub fn given_key(&self, pointer: &str) -> Option<(String, Value)> {
        self.layers.iter().rev().find_map(|(path, overrides)| {
            let value = Value::Object(overrides.config.clone()).pointer(pointer)?.clone();
            Some((format!("{path}.config{}", pointer.replace('/', ".")), value))
        })
    }

    pub fn has_config(&self) -> bool {
        self.layers.iter().any(|(_, overrides)| !overrides.config.is_empty())
    }

    /// `defaults` with the operator's `config` merged in, or with one section of it.
    pub fn merged(&self, mut defaults: Value, section: Option<&str>) -> Value {
        for (_, overrides) in &self.layers {
            match section {
                None => merge(&mut defaults, &Value::Object(overrides.config.clone())),
                Some(section) => {
                    if let Some(patch) = overrides.config.get(section) {
                        merge(&mut defaults, patch);
                    }
                }
            }
        }
        defaults
    }

    /// The setting that a flag, or else a key of the config file, overrides.
    pub fn setting<T: std::str::FromStr>(&mut self, flag: &str, pointer: Option<&str>, default: T, what: &str) -> T {
        let from_flag = self.given(flag).map(|text| (self.flag_path(flag), text.to_owned()));
        let from_file = || self.given_key(pointer?).and_then(|(path, value)| Some((path, scalar(&value)?)));
        let Some((path, text)) = from_flag.or_else(from_file) else { return default };
        text.parse().unwrap_or_else(|_| {
            self.problem(Problem::new(path, format!("`{text}` is not {what}")));
            default
        })
    }

    /// Records a port that the component listens on, and gives the address at which this node reaches it.
    pub fn listens(&mut self, address: SocketAddr, flag: &str) -> SocketAddr {
        self.takes_port(address, Some(self.flag_path(flag)));
        if address.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, address.port()).into() } else { address }
    }

    /// `setting` is the config path that moves it.
    pub fn takes_port(&mut self, address: SocketAddr, setting: Option<String>) {
        if address.port() != 0 {
            self.ports.push(Port { user: self.component.to_string(), address, setting });
        }
    }

    /// Records where other nodes reach a server that listens at `bound`.
    pub fn opens(&mut self, endpoint: ClientEndpoint, bound: SocketAddr) {
        let own = (self.inputs.identity.address, bound.port()).into();
        self.out.endpoints.insert(endpoint, if bound.ip().is_unspecified() { own } else { bound });
    }

    /// Gives a Kubernetes server its certificate and its address.
    pub fn serves_securely(&mut self, name: &'static str, bind: IpAddr, port: u16) -> SocketAddr {
        self.flag("--bind-address", bind);
        self.flag("--secure-port", port);
        self.path_flag("--tls-cert-file", credentials::certificate(self.inputs.layout, name));
        self.path_flag("--tls-private-key-file", credentials::key(self.inputs.layout, name));
        self.flag("--tls-min-version", "VersionTLS12");
        self.trust("--client-ca-file", CertificateAuthority::Kubernetes);
        self.trust("--requestheader-client-ca-file", CertificateAuthority::FrontProxy);
        self.flag("--requestheader-allowed-names", credentials::FRONT_PROXY_CLIENT);
        self.flag("--requestheader-username-headers", "X-Remote-User");
        self.flag("--requestheader-group-headers", "X-Remote-Group");
        self.flag("--requestheader-extra-headers-prefix", "X-Remote-Extra-");
        let bind = self.setting("--bind-address", None, bind, "an IP address");
        let port = self.setting("--secure-port", None, port, "a port");
        if self.component == Component::KubeApiserver {
            self.opens(ClientEndpoint::Api, (bind, port).into());
        }
        self.listens((bind, port).into(), "--secure-port")
    }

    pub fn trust(&mut self, flag: &str, ca: CertificateAuthority) {
        self.path_flag(flag, credentials::certificate(self.inputs.layout, ca.file_stem()));
        self.depends_on_ca(ca);
    }

    /// Few components read a CA's certificate again, and the one that they hold expires.
    fn depends_on_ca(&mut self, ca: CertificateAuthority) {
        let certificates = self.inputs.trusted(ca).unwrap_or_default();
        self.depends_on(&certificates);
    }

    /// Gives the component a client certificate.
    pub fn client_certificate(&mut self, certificate_flag: &str, key_flag: &str, name: &'static str) {
        self.path_flag(certificate_flag, credentials::certificate(self.inputs.layout, name));
        self.path_flag(key_flag, credentials::key(self.inputs.layout, name));
        self.client_certificates.push(name);
    }

    /// Renders the kubeconfig of the certificate that has the component's name.
    pub fn kubeconfig(&mut self) -> PathBuf {
        let name = self.component.name();
        self.client_certificates.push(name);
        self.depends_on_ca(CertificateAuthority::Kubernetes);
        let content = credentials::local_kubeconfig(self.inputs, self.out, name);
        self.json_file(&format!("{name}.kubeconfig"), &content)
    }

    /// JSON is YAML, and leaves no doubt about any value's type.
    pub fn json_file(&mut self, name: &str, content: &Value) -> PathBuf {
        self.file(name, format!("{content:#}\n"))
    }

    /// A file that the component reads when it starts.
    pub fn file(&mut self, name: &str, content: String) -> PathBuf {
        self.depends_on(&content);
        let path = self.inputs.layout.rendered().join(name);
        self.out.private_file(path.clone(), content);
        path
    }

    /// A file that is in no directory, and so disappears with the process, however that ends.
    pub fn own_file(&mut self, content: String) -> String {
        self.depends_on(&content);
        self.own_files.push(content);
        format!("/proc/self/fd/{}", super::own_file(self.own_files.len() - 1))
    }

    /// Adds `text` to the fingerprint, so that a change of it restarts the component.
    pub fn depends_on(&mut self, text: &str) {
        self.read_at_start.update(text.as_bytes());
        self.read_at_start.update(&[0]);
    }

    pub fn finish(mut self, probe: Probe) {
        if probe.address().is_some_and(|address| address.port() == 0) {
            let path = self.layers.last().map(|(path, _)| path.clone()).unwrap_or_default();
            let problem = Problem::new(path, "this turns off the port at which the component's health is checked");
            self.problem(problem.hint("choose a port other than 0"));
        }
        let upstream = binary_of(self.component);
        let binary = upstream.map_or(Ok(self.inputs.layout.agent_binary()), |binary| self.inputs.binary(binary));
        let binary = binary.unwrap_or_else(|problem| {
            self.problems.push(problem);
            PathBuf::new()
        });
        let mut flags: BTreeMap<_, _> = self.defaults.iter().map(|(flag, value)| (flag, vec![value.clone()])).collect();
        flags.extend(self.overridden.iter().map(|(flag, (_, values))| (flag, values.clone())));
        // The balancer is a subcommand of evenkeel itself.
        let mut args = if upstream.is_none() { vec![self.component.name().to_owned()] } else { Vec::new() };
        args.extend(flags.iter().flat_map(|(flag, all)| all.iter().map(move |value| format!("{flag}={value}"))));
        // A host file that a flag names is most likely read only at the start.
        let is_named = |path: &&PathBuf| flags.values().flatten().any(|value| Path::new(value) == *path);
        let named = self.out.managed_files.keys().filter(is_named).filter_map(|path| self.out.files.get(path));
        for content in named.map(|file| file.content.clone()).collect::<Vec<_>>() {
            self.depends_on(&content);
        }
        let mut env =
            BTreeMap::from([("PATH".into(), format!("{}:{SYSTEM_PATH}", self.inputs.layout.links().display()))]);
        if upstream.is_some_and(|binary| LOW_GOGC.contains(&binary)) {
            env.insert("GOGC".into(), "50".into());
        }
        env.extend(self.layers.iter().flat_map(|(_, overrides)| overrides.env.clone()));
        keep_cluster_traffic_direct(&mut env, self.component, self.inputs);
        if self.component.name().starts_with("kube") {
            // A restore takes etcd back in time, which no cache of Kubernetes' components would notice.
            self.depends_on(&self.inputs.place.epoch.to_string());
        }
        self.depends_on(&serde_json::json!([binary.to_string_lossy(), args, env]).to_string());
        args.extend(self.first_start.iter().map(|(flag, value)| format!("{flag}={value}")));
        let reloads = self.inputs.config.cluster.certificates.lifetime.0 >= SHORTEST_RELOADED_LIFETIME;
        let mut restarts_with = if reloads { Vec::new() } else { self.client_certificates.clone() };
        restarts_with.extend(&self.certificates_read_at_start);
        let spec = ProcessSpec {
            settings: self.settings(),
            fingerprint: hex::encode(self.read_at_start.finish()),
            restarts_with,
            defers_renewal: self.defers_renewal,
            ports: self.ports,
            own_files: self.own_files,
            // etcd leaves the mode of its snapshots to the umask. The others make files that pods must read.
            umask: if self.component.is_etcd() { 0o077 } else { 0o022 },
            binary,
            args,
            env,
            probe,
        };
        self.out.processes.insert(self.component, spec);
    }

    fn settings(&self) -> Vec<Setting> {
        let mut settings = Vec::new();
        for (path, overrides) in &self.layers {
            let setting =
                |part, key: &String, values| Setting { section: format!("{path}.{part}"), key: key.clone(), values };
            settings.extend(overrides.args.iter().map(|(flag, values)| setting("args", flag, values.0.clone())));
            settings.extend(
                overrides.config.iter().map(|(key, value)| setting("config", key, Vec::from_iter(scalar(value)))),
            );
            settings.extend(overrides.env.keys().map(|name| setting("env", name, Vec::new())));
        }
        settings
    }
}

/// A component that is given a proxy must still reach the node, pods and Services without it.
fn keep_cluster_traffic_direct(env: &mut BTreeMap<String, String>, component: Component, inputs: &Inputs) {
    if !env.keys().any(|name| ["HTTP_PROXY", "HTTPS_PROXY"].contains(&name.to_uppercase().as_str())) {
        return;
    }
    let given = ["NO_PROXY", "no_proxy"].into_iter().filter_map(|name| env.remove(name));
    let identity = inputs.identity;
    let ranges = inputs.ranges;
    let domain = &inputs.config.cluster.network.cluster_domain;
    let mut networks = [ranges.pod_ranges(), ranges.services.clone()].concat();
    // A new family must not restart the kubelet before its node is drained.
    if component == Component::Kubelet {
        let own = inputs.own_pod_ranges();
        networks.retain(|range| IpFamily::of_range(*range).first_range(&own).is_some());
    }
    // Nothing dials the secondary address, and a change of it must not restart the control plane.
    let ours = format!("{},{},{},.svc,.{domain}", identity.address, identity.name, comma_separated(&networks));
    // These two dial other nodes. A list of those would restart them at each join.
    let nodes = match component {
        _ if component.is_etcd() => Some("*".into()),
        Component::KubeApiserver => Some(private_ranges(identity.address)),
        _ => None,
    };
    let all = given.chain([ours]).chain(nodes).collect::<Vec<_>>().join(",");
    env.insert("NO_PROXY".into(), all);
}

/// Where the other nodes most likely are. IPv6 hosts often have global addresses, of which a site gets a /48.
fn private_ranges(own: IpAddr) -> String {
    match own {
        IpAddr::V4(_) => "10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,100.64.0.0/10".into(),
        IpAddr::V6(own) => format!("fc00::/7,{}", Ipv6Net::new_assert(own, 48).trunc()),
    }
}
