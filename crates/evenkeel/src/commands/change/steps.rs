//! Gets the binaries that an upgrade goes through on its way.

use evenkeel_api::{
    assets::{AssetRequest, AssetSet, Binary, Source},
    rollout::Step,
};
use evenkeel_plan::rollout::{
    proposal::ProposedGeneration,
    steps::{self, Project},
};

use super::{ChangePlanner, refused};
use crate::{failure::Failure, output};

impl ChangePlanner {
    /// Of several bundles, the source with the newest binaries, and all the others.
    pub fn open_bundles(
        &self,
        proposed: &ProposedGeneration,
        mut sources: Vec<Source>,
    ) -> Result<(Option<Source>, Vec<Step>), Failure> {
        if sources.len() <= 1 {
            return Ok((sources.pop(), Vec::new()));
        }
        let mut bundles = Vec::new();
        for source in sources {
            let assets = self.fetch(proposed, &AssetRequest::new(source.clone()), None)?;
            bundles.push(Step { source, assets });
        }
        let order = [Binary::KubeApiserver, Binary::Etcd, Binary::Containerd];
        bundles.sort_by_key(|bundle| order.map(|binary| bundle.assets.version_of(binary)));
        Ok((bundles.pop().map(|newest| newest.source), bundles))
    }

    /// The steps before `target`, which `request` gave. What the `bundles` lack is fetched from that request's source.
    pub fn steps_to(
        &self,
        proposed: &ProposedGeneration,
        request: &AssetRequest,
        target: &AssetSet,
        bundles: Vec<Step>,
    ) -> Result<Vec<Step>, Failure> {
        let Some(now) = &self.basis.spec.assets else { return Ok(Vec::new()) };
        let releases = steps::intermediates(now, target);
        for bundle in &bundles {
            if !releases.iter().any(|release| release.is_in(&bundle.assets)) {
                let name = evenkeel_assets::describe_source(&bundle.source);
                output::note(format_args!("This upgrade needs nothing from {name}."));
            }
        }
        let mut supplies = bundles;
        for release in releases {
            let Some(request) = release.request(request) else { continue };
            let assets = self.fetch(proposed, &request, None).map_err(|failure| {
                failure.details([format!("the upgrade must go through {release}"), "nothing was changed".into()])
            })?;
            supplies.push(Step { source: request.source, assets });
        }
        steps::arrange((&self.basis.spec.request.source, now), (&request.source, target), &supplies).map_err(refused)
    }

    /// As [`Self::steps_to`], for a changed config. That may fit no Kubernetes on the way, so the skew rules refuse one.
    pub(super) fn steps_of_config(
        &self,
        proposed: &ProposedGeneration,
        request: &AssetRequest,
        target: &AssetSet,
    ) -> Result<Vec<Step>, Failure> {
        let mut releases = self.basis.spec.assets.iter().flat_map(|now| steps::intermediates(now, target));
        if releases.any(|release| release.project == Project::Kubernetes) {
            return Ok(Vec::new());
        }
        self.steps_to(proposed, request, target, Vec::new())
    }
}
