//! Seeded damage that gets past checksums, and so reaches the parsers behind them. The backup's tests share it.

use fastrand::Rng;
use serde_json::{Value, json};

const BLOCK: usize = 512;
const CHECKSUM: std::ops::Range<usize> = 148..156;

/// Replaces, removes or renames one value, at any depth.
pub fn json(text: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut value = serde_json::from_slice(text).unwrap();
    somewhere_in(&mut value, random);
    value.to_string().into()
}

fn somewhere_in(value: &mut Value, random: &mut Rng) {
    let odd_text = random.choice(["", "..", "/etc/x", "a\0\u{1b}", "é", "0.0.0", "etcd-auxiliary-1", "::/0"]).unwrap();
    match value {
        Value::Object(map) if !map.is_empty() && random.u8(..10) > 0 => {
            let key = random.choice(map.keys()).unwrap().clone();
            match random.u8(..8) {
                0 => drop(map.remove(&key)),
                1 => drop(map.remove(&key).map(|moved| map.insert(odd_text.into(), moved))),
                _ => somewhere_in(&mut map[&key], random),
            }
        }
        Value::Array(items) if !items.is_empty() && random.bool() => {
            somewhere_in(random.choice(items).unwrap(), random)
        }
        _ => {
            let odd = [json!(null), json!(0), json!(-1), json!(u64::MAX), json!(i64::MIN), json!([]), json!({})];
            *value = if random.bool() { odd_text.into() } else { random.choice(odd).unwrap() };
        }
    }
}

/// Changes the name, size or type in one header of an archive, and gives that header its right checksum.
pub fn tar_header(archive: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut bytes = archive.to_vec();
    let headers = bytes.chunks_exact_mut(BLOCK).filter(|block| block[257..].starts_with(b"ustar"));
    let header = random.choice(Vec::from_iter(headers)).unwrap();
    match random.u8(..4) {
        0 => header[random.usize(..20)] = random.u8(..),
        1 => header[random.usize(124..135)] = random.u8(b'0'..=b'7'),
        // A size in binary, which can be any number.
        2 => header[124..136].fill(random.u8(0x80..)),
        _ => header[156] = random.choice(*b"1235LKSxg").unwrap(),
    }
    header[CHECKSUM].fill(b' ');
    let sum: u32 = header.iter().copied().map(u32::from).sum();
    header[CHECKSUM].copy_from_slice(format!("{sum:07o}\0").as_bytes());
    bytes
}
