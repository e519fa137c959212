//! kube-proxy's addresses, and a cluster without it.

use super::*;

const OFF: &str = "network: {provider: none, kubeProxy: false}";

#[test]
fn turning_it_off_frees_its_ports_and_restarts_nothing_else() {
    for role in [Role::Controller, Role::Worker] {
        let given = |yaml| {
            let config = Config { cluster: admission::config_for(role, &config(yaml).cluster), nodes: Vec::new() };
            placed_under(&config, role, |_| ()).0
        };
        let mut on = given("network: {provider: none}");
        let off = given(OFF);
        assert!(on.processes.remove(&Component::KubeProxy).is_some());
        assert_eq!(on.processes, off.processes);
        assert!(off.ports().iter().all(|port| ![10249, 10256].contains(&port.address.port())));
        assert!(off.certificate_specs.contains_key(credentials::PROXY));
        let mut gone = on.files.keys().filter(|path| !off.files.contains_key(*path));
        assert!(gone.all(|path| off.absent.contains(path)));
    }
}

#[test]
fn settings_for_a_kube_proxy_that_is_off_are_refused() {
    let settings = "components: {kube-proxy: {args: {--v: 2}}}";
    let problems = try_render(&config(&format!("{OFF}\n{settings}\n{NODE}{settings}")));
    let paths: Vec<_> = problems.into_iter().map(|problem| problem.path).collect();
    assert_eq!(paths, ["components.kube-proxy", "nodes.0.components.kube-proxy"]);
}

#[test]
fn an_empty_address_is_the_default_one() {
    let out = rendered("components: {kube-proxy: {config: {metricsBindAddress: '', healthzBindAddress: ''}}}");
    let ports = out.processes[&Component::KubeProxy].ports.iter().map(|port| port.address.to_string());
    assert_eq!(Vec::from_iter(ports), ["127.0.0.1:10249", "0.0.0.0:10256"]);
}
