//! The manifest as a page of the manual.

use serde_json::Value;

const HEADER: &str = "# Reference

`cargo xtask schema` writes this page. [Operations](operations.md) has the shapes and the maths, and
[manifest.json](../schemas/manifest.json) has the same facts for programs. A confusion is a misreading
that a [diagnosis](adapters.md#diagnosis) can name.
";

pub fn render(operations: &[Value]) -> String {
    operations.iter().fold(HEADER.to_owned(), |page, op| page + &section(op))
}

fn section(op: &Value) -> String {
    let mut text = format!(
        "\n## `{}`\n\n| parameter | values | default | meaning |\n| --- | --- | --- | --- |\n",
        word(&op["name"])
    );
    for (name, schema) in op["parameters"].as_object().into_iter().flatten() {
        let meaning = word(&schema["description"]).replace('\n', " ").replace('|', "\\|");
        text +=
            &format!("| `{name}` | {} | `{}` | {meaning} |\n", values(schema), schema["default"]);
    }
    let result =
        op["result"]["properties"].as_object().into_iter().flat_map(|keys| keys.keys().cloned());
    let confusions = items(&op["confusions"]).map(|confusion| word(&confusion["name"]));
    let lists: [(&str, Vec<String>); 4] = [
        ("Inputs", items(&op["inputs"]).map(word).collect()),
        ("Outputs", items(&op["outputs"]).map(word).collect()),
        ("Result", result.collect()),
        ("Confusions", confusions.collect()),
    ];
    let lists = lists.iter().filter(|list| !list.1.is_empty());
    let lists: String =
        lists.map(|(title, names)| format!("- {title}: `{}`\n", names.join("`, `"))).collect();
    if lists.is_empty() { text } else { format!("{text}\n{lists}") }
}

fn values(schema: &Value) -> String {
    let allowed =
        items(&schema["enum"]).filter(|value| !value.is_null()).map(|value| format!("`{value}`"));
    let allowed: Vec<String> = allowed.collect();
    let kind = items(&schema["type"]).next().unwrap_or(&schema["type"]);
    if allowed.is_empty() { word(kind) } else { allowed.join(", ") }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn word(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}
