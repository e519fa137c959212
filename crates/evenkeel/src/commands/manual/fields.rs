//! The reference of the config's fields.

use serde_json::Value;

use super::cell;

const HEAD: &str = "# Config fields

This page is the output of `evenkeel manual fields`. [Configuration](configuration.md) explains the file. `NAME` stands for
a key of your choice, and `[]` for each item of a list.
";

pub fn reference(schema: &Value) -> String {
    let table = |title: &str, document: &Value| {
        format!("\n## {title}\n\n| field | type | default | meaning |\n|---|---|---|---|\n{}", rows_below("", document))
    };
    format!("{HEAD}{}{}", table("Cluster", &schema["else"]), table("Node", &schema["then"]))
}

fn rows_below(path: &str, schema: &Value) -> String {
    let below = |name: &str| format!("{path}.{name}").trim_start_matches('.').to_owned();
    let mut rows = String::new();
    // Fields of one shape, such as the components, share the rows that describe it.
    let mut described: Vec<(String, &Value)> = Vec::new();
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let shape = &field["properties"];
        match described.iter().find(|(_, known)| shape.is_object() && *known == shape) {
            Some((first, _)) => rows += &row(&below(name), field, &format!("Its fields are those of `{first}`.")),
            None => rows += &(row(&below(name), field, "") + &rows_below(&below(name), field)),
        }
        described.push((below(name), shape));
    }
    for (inner, path) in [("additionalProperties", below("NAME")), ("items", format!("{path}[]"))] {
        rows.extend(schema.get(inner).map(|inner| rows_below(&path, inner)));
    }
    rows
}

fn row(path: &str, field: &Value, remark: &str) -> String {
    let default = match &field["default"] {
        Value::Null | Value::Object(_) => String::new(),
        Value::Array(items) if items.is_empty() => String::new(),
        Value::String(text) => format!("`{text}`"),
        other => format!("`{other}`"),
    };
    let meaning = format!("{} {remark}", field["description"].as_str().unwrap_or_default());
    format!("| `{path}` | {} | {default} | {} |\n", types(field).join(" or "), cell(meaning.trim()))
}

/// The values that it can have, where they can be listed, and otherwise their types.
fn types(field: &Value) -> Vec<String> {
    let each = |key: &str| match &field[key] {
        Value::Array(items) => items.iter().collect(),
        one => vec![one],
    };
    let texts = |key: &str| each(key).into_iter().filter_map(Value::as_str);
    let mut choices: Vec<_> = texts("const").chain(texts("enum")).map(|value| format!("`{value}`")).collect();
    choices.extend(each("oneOf").into_iter().chain(each("anyOf")).filter(|choice| choice.is_object()).flat_map(types));
    let in_yaml = |name: &str| name.replace("object", "map").replace("array", "list").replace("string", "text");
    if choices.is_empty() { texts("type").filter(|name| *name != "null").map(in_yaml).collect() } else { choices }
}
