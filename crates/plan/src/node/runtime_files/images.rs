//! The blobs and layers that an image consists of.

use std::collections::{BTreeMap, BTreeSet};

use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::is_sha256;

/// By name. An image has a name for each tag, and others for its digest and its ID.
pub type Images = BTreeMap<String, Image>;

/// What a name points to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Image {
    pub digest: String,
    pub media_type: String,
    pub size: u64,
    pub pinned: bool,
}

impl Image {
    pub fn is_complete(&self) -> bool {
        blob_name(&self.digest).is_some() && !self.media_type.is_empty() && self.size > 0
    }

    /// The `index.json` of an OCI archive that gives the image these names.
    pub fn index(&self, names: &[String]) -> Value {
        let Self { digest, media_type, size, .. } = self;
        let entry = |name| {
            let annotations = json!({"io.containerd.image.name": name});
            json!({"mediaType": media_type, "digest": digest, "size": size, "annotations": annotations})
        };
        json!({"schemaVersion": 2, "manifests": Vec::from_iter(names.iter().map(entry))})
    }
}

/// The name of a blob's file in the content store.
pub fn blob_name(digest: &str) -> Option<&str> {
    digest.strip_prefix("sha256:").filter(|name| is_sha256(name))
}

/// containerd gives each image such a name by itself.
pub fn is_id(name: &str) -> bool {
    blob_name(name).is_some()
}

/// An import that failed in this way says nothing against the image.
pub fn is_fault_of_the_disk(error: &str) -> bool {
    let causes = ["no space left", "read-only file system", "quota exceeded", "input/output error"];
    causes.iter().any(|cause| error.to_lowercase().contains(cause))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layer {
    /// Names the layer together with all below it, and so its snapshot.
    pub chain_id: String,
    /// The digest of its tar archive.
    pub diff_id: String,
    /// The digest of that archive as it is stored, which is mostly compressed.
    pub blob: String,
}

impl Layer {
    pub fn is_unpacked_as(&self, snapshot_key: &str) -> bool {
        snapshot_key.rsplit('/').next() == Some(self.chain_id.as_str())
    }
}

/// All that an image refers to, for any platform. Not all of it need be in the store.
#[derive(Debug, Default)]
pub struct Contents {
    /// The digests of its indexes, manifests and configs.
    pub documents: BTreeSet<String>,
    pub layers: Vec<Layer>,
}

impl Contents {
    /// `read` gives the JSON with a digest, or null.
    pub fn of(image: &Image, read: impl Fn(&str) -> Value) -> Self {
        let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let mut found = Self::default();
        let mut unread = vec![image.digest.clone()];
        while let Some(next) = unread.pop() {
            if !found.documents.insert(next.clone()) {
                continue;
            }
            let document = read(&next);
            unread.extend(list(&document["manifests"]).iter().map(|manifest| text(&manifest["digest"])));
            let Some(config) = document["config"]["digest"].as_str() else { continue };
            found.documents.insert(config.into());
            let mut below = None;
            for (layer, diff_id) in list(&document["layers"]).iter().zip(list(&read(config)["rootfs"]["diff_ids"])) {
                let diff_id = text(&diff_id);
                let chain_id = match below {
                    None => diff_id.clone(),
                    Some(below) => digest_of(&format!("{below} {diff_id}")),
                };
                below = Some(chain_id.clone());
                found.layers.push(Layer { chain_id, diff_id, blob: text(&layer["digest"]) });
            }
        }
        found
    }

    /// An image still runs without a layer's blob. But if the layer has no summary either, nothing can show that it is
    /// damaged. A pinned image came from an archive, so it is then imported again.
    pub fn must_be_dropped(
        &self,
        damaged: &BTreeSet<String>,
        is_pinned: bool,
        has_summary: impl Fn(&Layer) -> bool,
    ) -> bool {
        let is_doubtful = |layer: &Layer| damaged.contains(&layer.blob) && !has_summary(layer);
        !self.documents.is_disjoint(damaged) || (is_pinned && self.layers.iter().any(is_doubtful))
    }

    pub fn blobs(&self) -> BTreeSet<String> {
        self.documents.iter().chain(self.layers.iter().map(|layer| &layer.blob)).cloned().collect()
    }
}

fn digest_of(text: &str) -> String {
    format!("sha256:{}", hex::encode(digest(&SHA256, text.as_bytes())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_that_may_have_no_other_source_outlasts_the_blob_of_a_layer() {
        let layer = Layer { chain_id: "a".into(), diff_id: "a".into(), blob: "a.gz".into() };
        let contents = Contents { documents: ["config".into()].into(), layers: vec![layer] };
        let is_dropped = |blob: &str, is_pinned, has_summary| {
            contents.must_be_dropped(&[blob.into()].into(), is_pinned, |_| has_summary)
        };
        assert!(is_dropped("config", false, true) && is_dropped("a.gz", true, false));
        assert!(!is_dropped("a.gz", false, false) && !is_dropped("a.gz", true, true));
    }

    #[test]
    fn an_index_leads_to_the_layers_of_the_platforms_that_are_there() {
        let read = |digest: &str| match digest {
            "index" => json!({"manifests": [{"digest": "ours"}, {"digest": "absent"}, {"digest": "index"}]}),
            "ours" => json!({"config": {"digest": "config"}, "layers": [{"digest": "a.gz"}, {"digest": "b.gz"}]}),
            "config" => json!({"rootfs": {"diff_ids": ["a", "b"]}}),
            _ => Value::Null,
        };
        let contents = Contents::of(&Image { digest: "index".into(), ..Image::default() }, read);
        assert_eq!(Vec::from_iter(contents.blobs()), ["a.gz", "absent", "b.gz", "config", "index", "ours"]);
        let chain = Vec::from_iter(contents.layers.iter().map(|layer| layer.chain_id.as_str()));
        assert_eq!(chain, ["a", "sha256:c8687a08aa5d6ed2044328fa6a697ab8e96dc34291e8c2034ae8c38e6fcc6d65"]);
    }
}
