//! Reads a Kubernetes object from JSON into a view: a struct with only the fields that a decision uses.
//!
//! A field that is absent, null or of another type reads as empty, zero or `false`. A custom resource can have any
//! shape, and one odd field must not hide the rest of the object.
//!
//! A view is made of structs, `Option`, `Vec`, maps, `String`, `bool`, `u64`, `i64`, `Value`, and enums that have a
//! `#[serde(other)]` variant.

use serde::{
    Deserializer,
    de::{
        DeserializeOwned, IntoDeserializer, Visitor,
        value::{MapDeserializer, SeqDeserializer},
    },
    forward_to_deserialize_any,
};
use serde_json::{Error, Value};

pub fn read<T: DeserializeOwned + Default>(object: &Value) -> T {
    T::deserialize(Lenient(object)).unwrap_or_default()
}

pub fn read_all<T: DeserializeOwned + Default>(objects: &[Value]) -> Vec<T> {
    objects.iter().map(read).collect()
}

struct Lenient<'a>(&'a Value);

impl<'de> IntoDeserializer<'de, Error> for Lenient<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

type Names = &'static [&'static str];

impl<'de> Deserializer<'de> for Lenient<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.0.deserialize_any(visitor)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(self.0.as_bool().unwrap_or_default())
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_u64(self.0.as_u64().unwrap_or_default())
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_i64(self.0.as_i64().unwrap_or_default())
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_str(self.0.as_str().unwrap_or_default())
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: Names, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_enum(self.0.as_str().unwrap_or_default().into_deserializer())
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let items = self.0.as_array().into_iter().flatten();
        visitor.visit_seq(SeqDeserializer::new(items.map(Lenient)))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let entries = self.0.as_object().into_iter().flatten();
        visitor.visit_map(MapDeserializer::new(entries.map(|(key, value)| (key.as_str(), Lenient(value)))))
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, fields: Names, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(MapDeserializer::new(fields.iter().map(|field| (*field, Lenient(&self.0[field])))))
    }

    forward_to_deserialize_any! {
        i8 i16 i32 u8 u16 u32 f32 f64 char str bytes byte_buf unit unit_struct newtype_struct tuple tuple_struct
        identifier ignored_any
    }
}

#[cfg(test)]
mod tests {
    use crate::kubernetes::views::Metadata;
    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    #[derive(Debug, Default, PartialEq, Deserialize)]
    enum Phase {
        Bound,
        #[default]
        #[serde(other)]
        Other,
    }

    #[derive(Debug, Default, PartialEq, Deserialize)]
    struct View {
        name: String,
        metadata: Metadata,
        phases: Vec<Phase>,
        ready: bool,
        count: u64,
        code: i64,
        raw: Value,
    }

    #[test]
    fn a_field_of_the_wrong_type_reads_as_empty_and_spoils_no_other() {
        for odd in [json!(null), json!("text"), json!(1.5), json!([]), json!({"a": [1]})] {
            let object = json!({"name": "a", "metadata": odd, "phases": odd, "ready": odd, "count": odd, "code": odd, "raw": odd});
            assert_eq!(read::<View>(&object), View { name: "a".into(), raw: odd, ..View::default() });
        }
    }

    #[test]
    fn an_unknown_variant_keeps_its_place_in_a_list() {
        let view: View = read(&json!({"phases": ["New", 7, "Bound"], "code": -1}));
        assert_eq!(view.phases, [Phase::Other, Phase::Other, Phase::Bound]);
        assert_eq!(view.code, -1);
    }
}
