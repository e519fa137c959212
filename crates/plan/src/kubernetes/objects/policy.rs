//! The admission policy that shuts removed nodes out, since their certificates cannot be revoked.

use std::collections::BTreeSet;

use evenkeel_api::membership::{Membership, Phase, group_of};
use serde_json::{Value, json};

use super::stamp;

pub const API_VERSION: &str = "admissionregistration.k8s.io/v1";
pub const KINDS: [&str; 2] = ["ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"];
pub const NAME: &str = "evenkeel-removed-nodes";
/// CEL takes no expression of more than 100,000 characters.
const GROUPS_PER_EXPRESSION: usize = 500;

/// One object of each of `KINDS`, or none while no node is shut out.
pub fn wanted(membership: &Membership) -> Option<[Value; 2]> {
    let expelled =
        membership.members.values().filter(|member| member.phase == Phase::Expelled).map(|member| &member.id);
    let groups: BTreeSet<_> = expelled.chain(membership.removed.keys()).map(|id| group_of(id)).collect();
    if groups.is_empty() {
        return None;
    }
    let everything = json!({"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["*"], "resources": ["*/*"]});
    let object =
        |kind, spec| json!({"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": NAME}, "spec": spec});
    let message = "this node has been removed from the cluster";
    let deny = |groups: &[String]| {
        let expression =
            format!("!has(request.userInfo.groups) || !request.userInfo.groups.exists(g, g in {})", json!(groups));
        json!({"expression": expression, "reason": "Forbidden", "message": message})
    };
    let validations: Vec<_> = Vec::from_iter(groups).chunks(GROUPS_PER_EXPRESSION).map(deny).collect();
    let mut policy = object(
        KINDS[0],
        json!({
            "failurePolicy": "Fail",
            "matchConstraints": {"resourceRules": [everything]},
            "validations": validations,
        }),
    );
    stamp(&mut policy);
    // The binding changes with the policy, so that a controller that has read an older pair can delete neither.
    let mut binding = object(KINDS[1], json!({"policyName": NAME, "validationActions": ["Deny"]}));
    binding["metadata"] = policy["metadata"].clone();
    Some([policy, binding])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{etcd::members::tests::World, kubernetes::objects::satisfies, membership::departure::NodeAction};

    #[test]
    fn a_node_is_named_from_its_expulsion_on_and_its_tombstone_changes_nothing() {
        let mut world = World::with_voters(3);
        world.set("n2", Phase::Departing);
        assert_eq!(wanted(&world.membership), None);
        world.set("n2", Phase::Expelled);
        let expelled = wanted(&world.membership).unwrap();
        let expression = expelled[0]["spec"]["validations"][0]["expression"].as_str().unwrap();
        assert!(expression.ends_with(r#"g in ["evenkeel:node:n2"])"#), "{expression}");
        assert!(NodeAction::ShutOut.finish("n2", &mut world.membership, Default::default(), 0));
        assert_eq!(wanted(&world.membership).unwrap(), expelled);
        world.set("n3", Phase::Expelled);
        assert!(wanted(&world.membership).unwrap().iter().zip(&expelled).all(|(new, old)| !satisfies(old, new)));
    }

    #[test]
    fn no_expression_outgrows_cel_however_many_nodes_are_named() {
        let mut world = World::with_voters(2);
        world.set("n2", Phase::Expelled);
        NodeAction::ShutOut.finish("n2", &mut world.membership, Default::default(), 0);
        let tombstone = world.membership.removed["n2"].clone();
        world.membership.removed = (0..3001).map(|number| (format!("{number:064}"), tombstone.clone())).collect();
        let [policy, _] = wanted(&world.membership).unwrap();
        let validations = policy["spec"]["validations"].as_array().unwrap();
        let expressions: Vec<_> =
            validations.iter().map(|validation| validation["expression"].as_str().unwrap()).collect();
        assert!(expressions.iter().all(|expression| expression.len() < 100_000));
        assert_eq!(expressions.concat().matches("evenkeel:node:").count(), 3001);
    }
}
