//! flannel's JSON network config, which becomes our own fields as the file is loaded.

use ipnet::IpNet;
use serde_json::{Map, Value, json};

use crate::{
    IpFamily, Origin, Problem,
    load::{Read, read_text},
    report::suggest,
    shape::Shaper,
};

const INLINE: &str = "network.flannel";
const FILE: &str = "network.flannelFile";
const KEYS: [&str; 12] = [
    "Network",
    "SubnetLen",
    "SubnetMin",
    "SubnetMax",
    "Backend",
    "EnableIPv4",
    "EnableIPv6",
    "EnableNFTables",
    "IPv6Network",
    "IPv6SubnetLen",
    "IPv6SubnetMin",
    "IPv6SubnetMax",
];
const BACKEND_KEYS: [&str; 9] = ["Type", "VNI", "Port", "MTU", "DirectRouting", "GBP", "Learning", "MacPrefix", "Name"];
const FAMILY_KEYS: [FamilyKeys; 2] = [
    FamilyKeys {
        family: IpFamily::V4,
        enable: "EnableIPv4",
        range: "Network",
        subnet_length: "SubnetLen",
        example: "10.244.0.0/16",
    },
    FamilyKeys {
        family: IpFamily::V6,
        enable: "EnableIPv6",
        range: "IPv6Network",
        subnet_length: "IPv6SubnetLen",
        example: "fd00:244::/56",
    },
];

struct FamilyKeys {
    family: IpFamily,
    enable: &'static str,
    range: &'static str,
    subnet_length: &'static str,
    example: &'static str,
}

/// Replaces `flannel` or `flannelFile` in the `network` section with the fields that it stands for.
pub fn resolve(network: &mut Map<String, Value>, shaper: &mut Shaper, read: Read) {
    let mut take = |key| network.remove(key).filter(|value| !value.is_null());
    let (path, file, given) = match (take("flannel"), take("flannelFile")) {
        (Some(_), Some(_)) => return shaper.report.refuse(FILE, "`flannel` is given too", "keep one of the two"),
        (Some(given), None) => (INLINE, None, given),
        (None, Some(Value::String(name))) => match read_text(read, &name) {
            Ok(text) => (FILE, Some((name, text.clone())), text.into()),
            Err(why) => return shaper.report.refuse_file(FILE, &name, &why),
        },
        (None, _) => return,
    };
    if network.get("provider").is_some_and(|provider| provider == "none") {
        let hint = "remove one of the two; a flannel that you install yourself reads its own config";
        return shaper.report.refuse(path, "it configures the built-in network, but `provider` is none", hint);
    }
    let mut reader = Reader { shaper, network, path, file };
    let config = match given {
        Value::String(text) => serde_json::from_str(&text),
        config => Ok(config),
    };
    match config {
        Ok(config) => reader.config(&config),
        Err(error) => {
            let origin = reader.file.map(|(file, _)| Origin { file, line: error.line() as u64 });
            let problem = Problem::new(path, format!("this is not valid JSON: {error}"));
            let hint = "give the content of flannel's net-conf.json; a file's name goes under `flannelFile`";
            reader.shaper.report.problems.push(Problem { origin, ..problem.hint(hint) });
        }
    }
}

struct Reader<'a, 'b> {
    shaper: &'a mut Shaper<'b>,
    network: &'a mut Map<String, Value>,
    path: &'static str,
    /// The name and the text, if the config is in a file of its own.
    file: Option<(String, String)>,
}

struct Field<'v> {
    /// As flannel's documentation spells it.
    name: &'static str,
    path: String,
    value: &'v Value,
}

impl Reader<'_, '_> {
    fn config(&mut self, config: &Value) {
        let Some(fields) = self.fields(config, self.path, &KEYS) else { return };
        self.ranges(&fields);
        for field in &fields {
            match field.name {
                "SubnetMin" | "SubnetMax" | "IPv6SubnetMin" | "IPv6SubnetMax" => {
                    self.ignore(field, "as with flannel on Kubernetes, each Node has a podCIDR")
                }
                "Backend" => self.backend(field),
                _ => {}
            }
        }
        if named(&fields, "Backend").is_none() {
            self.shaper.report.warn(self.path, "there is no `Backend`, so flannel would use udp", "vxlan is used");
        }
    }

    /// Sets the pod ranges and their mask sizes.
    fn ranges(&mut self, fields: &[Field]) {
        let mut families: Vec<_> = FAMILY_KEYS.iter().filter(|keys| self.is_enabled(keys, fields)).collect();
        if families.is_empty() {
            return self.shaper.report.refuse(self.path, "neither IPv4 nor IPv6 is enabled", "enable one of them");
        }
        // flannel's config does not say which family is the primary one.
        let first_given = ["podCIDRs", "serviceCIDRs"].iter().find_map(|key| self.network.get(*key)?.get(0)?.as_str());
        if first_given.is_some_and(|range| range.contains(':')) {
            families.reverse();
        }
        let has_own_sizes = self.network.contains_key("nodeCIDRMaskSizes");
        let mut ranges = Vec::new();
        let mut sizes = Vec::new();
        // The keys at which a later error about our fields points.
        let mut ranges_from = None;
        let mut sizes_from = None;
        for (index, keys) in families.into_iter().enumerate() {
            let Some((field, range)) = self.range(keys, fields) else { return };
            ranges.push(range);
            ranges_from.get_or_insert(field);
            let usual = keys.family.default_node_prefix();
            let length = named(fields, keys.subnet_length);
            if let Some(size) = length.and_then(|length| self.number(length, range.max_prefix_len().into())) {
                sizes.push(json!(size));
                sizes_from = length;
            } else if let Some(own) = self.network.get("nodeCIDRMaskSizes").and_then(|sizes| sizes.get(index)) {
                sizes.push(own.clone());
            } else if range.prefix_len() + 2 > usual && !has_own_sizes {
                // flannel leaves room for four nodes in a range that is too small for its usual subnets.
                sizes.push(json!(range.prefix_len() + 2));
                sizes_from.get_or_insert(field);
            } else {
                sizes.push(json!(usual));
            }
        }
        if let Some(field) = ranges_from {
            self.set(field, &["podCIDRs"], json!(ranges));
        }
        if let Some(field) = sizes_from {
            self.set(field, &["nodeCIDRMaskSizes"], sizes.into());
        }
    }

    fn is_enabled(&mut self, keys: &FamilyKeys, fields: &[Field]) -> bool {
        let switch = named(fields, keys.enable);
        if let Some(switch) = switch.filter(|switch| !switch.value.is_boolean()) {
            self.mismatch(switch, "true or false");
        }
        let is_enabled = switch.and_then(|switch| switch.value.as_bool()).unwrap_or(keys.family == IpFamily::V4);
        if let Some(range) = named(fields, keys.range).filter(|_| !is_enabled) {
            self.ignore(range, &format!("`{}` is not true", keys.enable));
        }
        is_enabled
    }

    fn range<'f, 'v>(&mut self, keys: &FamilyKeys, fields: &'f [Field<'v>]) -> Option<(&'f Field<'v>, IpNet)> {
        let Some(field) = named(fields, keys.range) else {
            let hint = format!("add the pods' {} range", keys.family);
            self.shaper.report.refuse(self.path, format!("`{}` is missing", keys.range), hint);
            return None;
        };
        let range = field.value.as_str().and_then(|text| text.parse::<IpNet>().ok());
        let Some(range) = range.filter(|range| IpFamily::of_range(*range) == keys.family) else {
            self.mismatch(field, &format!("an {} range, such as \"{}\"", keys.family, keys.example));
            return None;
        };
        Some((field, range.trunc()))
    }

    fn backend(&mut self, backend: &Field) {
        let kind = backend.value.as_object().into_iter().flatten().find(|(key, _)| key.eq_ignore_ascii_case("Type"));
        if let Some((key, kind)) = kind.filter(|(_, kind)| !kind.as_str().is_some_and(is_vxlan)) {
            let hint = match kind.as_str() {
                Some("host-gw") => "use \"vxlan\" with \"DirectRouting\": true, which routes in the same way",
                _ => "use \"vxlan\", or set `provider: none` and install flannel itself",
            };
            let path = self.locate(&backend.path, key);
            return self.shaper.report.refuse(&path, format!("the backend {kind} is not supported"), hint);
        }
        let Some(fields) = self.fields(backend.value, &backend.path, &BACKEND_KEYS) else { return };
        if kind.is_none() {
            self.shaper.report.refuse(&backend.path, "`Type` is missing", "add \"Type\": \"vxlan\"");
        }
        for field in &fields {
            let mut copy = |ours, max| self.number(field, max).map(|n| self.set(field, &["vxlan", ours], n.into()));
            match field.name {
                "VNI" if field.value == 0 => self.mismatch(field, "a number from 1"),
                "VNI" => drop(copy("vni", u32::MAX.into())),
                "Port" => drop(copy("port", u16::MAX.into())),
                "MTU" => drop(copy("mtu", u16::MAX.into())),
                "DirectRouting" if field.value.is_boolean() => {
                    self.set(field, &["vxlan", "directRouting"], field.value.clone());
                }
                "DirectRouting" => self.mismatch(field, "true or false"),
                "GBP" => self.require(field, false, "group-based policy is not supported"),
                "Learning" if field.value != false => self.ignore(field, "every peer is known from its Node"),
                _ => {}
            }
        }
    }

    /// Like flannel, it accepts a key in any case, treats null as absent, and does not fail on an unknown key.
    fn fields<'v>(&mut self, object: &'v Value, path: &str, known: &[&'static str]) -> Option<Vec<Field<'v>>> {
        let Some(object) = object.as_object() else {
            self.shaper.report.refuse(path, "expected a JSON object", "write it in braces");
            return None;
        };
        let mut fields = Vec::<Field>::new();
        for (key, value) in object.iter().filter(|(_, value)| !value.is_null()) {
            let path = self.locate(path, key);
            match known.iter().find(|name| name.eq_ignore_ascii_case(key)) {
                Some(name) if fields.iter().any(|field| field.name == *name) => {
                    self.shaper.report.refuse(&path, format!("`{name}` is given twice"), "keep one of the two");
                }
                Some(name) => fields.push(Field { name, path, value }),
                None => self.shaper.report.warn(&path, "unknown key, which is ignored", suggest(key, known)),
            }
        }
        Some(fields)
    }

    /// Records where a key is in flannel's file, and returns its path.
    fn locate(&mut self, parent: &str, key: &str) -> String {
        let path = format!("{parent}.{}", key.escape_debug());
        if let Some((file, text)) = &self.file
            && let Some(index) = text.lines().position(|line| line.contains(&format!("\"{key}\"")))
        {
            self.shaper.origins.0.insert(path.clone(), Origin { file: file.clone(), line: index as u64 + 1 });
        }
        path
    }

    /// Zero asks flannel for its default.
    fn number(&mut self, field: &Field, max: u64) -> Option<u64> {
        let number = field.value.as_u64().filter(|number| *number <= max);
        if number.is_none() {
            self.mismatch(field, &format!("a whole number up to {max}"));
        }
        number.filter(|number| *number > 0)
    }

    fn require(&mut self, field: &Field, wanted: bool, why: &str) {
        match field.value.as_bool() {
            None => self.mismatch(field, "true or false"),
            Some(given) if given != wanted => self.shaper.report.refuse(&field.path, why, "remove the key"),
            Some(_) => {}
        }
    }

    fn ignore(&mut self, field: &Field, why: &str) {
        self.shaper.report.warn(&field.path, "it has no effect", why);
    }

    fn mismatch(&mut self, field: &Field, wanted: &str) {
        self.shaper.report.refuse(&field.path, format!("{} does not fit here", field.value), format!("give {wanted}"));
    }

    /// Sets one of our fields, so that a later error about it points at flannel's key.
    fn set(&mut self, field: &Field, keys: &[&str], value: Value) {
        let Some((key, sections)) = keys.split_last() else { return };
        let path = format!("network.{}", keys.join("."));
        let section = sections.iter().try_fold(&mut *self.network, |section, name| {
            section.entry(*name).or_insert_with(|| json!({})).as_object_mut()
        });
        let Some(section) = section else { return };
        let origin = self.shaper.origins.nearest(&field.path).cloned();
        match section.get(*key).filter(|ours| !ours.is_null()) {
            Some(ours) if *ours == value => {}
            Some(ours) => {
                let place = origin.map(|origin| format!(" at {origin}")).unwrap_or_default();
                let message = format!("it is {ours}, but flannel's `{}`{place} makes it {value}", field.name);
                self.shaper.report.refuse(&path, message, "keep one of the two");
            }
            None => {
                section.insert((*key).into(), value);
                self.shaper.origins.0.extend(origin.map(|origin| (path, origin)));
            }
        }
    }
}

fn named<'f, 'v>(fields: &'f [Field<'v>], name: &str) -> Option<&'f Field<'v>> {
    fields.iter().find(|field| field.name == name)
}

fn is_vxlan(kind: &str) -> bool {
    kind.eq_ignore_ascii_case("vxlan")
}
