//! Each of the broker's layers uses only those before it.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

/// `docs/architecture.md` says what each is for.
const LAYERS: [&str; 19] = [
    "amqp",
    "client",
    "model",
    "routing",
    "catalog",
    "audit",
    "mail",
    "endpoint",
    "store",
    "log",
    "replication",
    "queue",
    "protocol",
    "controller",
    "broker",
    "admin",
    "server",
    "embedded",
    "cli",
];

/// These do not use the layers beside them either, although those come earlier.
const INDEPENDENT: [(&str, &[&str]); 3] = [
    ("log", &["amqp", "catalog", "endpoint"]),
    ("queue", &["amqp", "replication"]),
    ("protocol", &["log", "replication", "queue"]),
];

#[test]
fn layers_point_one_way() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for file in files_in(&source) {
        let top = file.strip_prefix(&source).unwrap().iter().next().unwrap().to_str().unwrap();
        let layer = top.trim_end_matches(".rs");
        if ["lib", "main"].contains(&layer) {
            continue;
        }
        let rank = LAYERS.iter().position(|known| *known == layer).unwrap_or_else(|| panic!("{layer} is no layer"));
        let avoided = INDEPENDENT.iter().find(|(name, _)| *name == layer).map_or(&[][..], |(_, avoided)| avoided);
        let text = fs::read_to_string(&file).unwrap();
        for used in modules_used_in(&text) {
            let is_forbidden = LAYERS[rank + 1..].contains(&used) || avoided.contains(&used);
            assert!(!is_forbidden, "{} must not use `{used}`", file.display());
        }
    }
}

/// The store is left out, because the disk threads share parts of it.
#[test]
fn core_takes_no_lock_and_opens_nothing() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let core = LAYERS.iter().skip_while(|layer| **layer != "routing").take_while(|layer| **layer != "admin");
    for file in core.filter(|layer| **layer != "store").flat_map(|layer| files_in(&source.join(layer))) {
        let text = fs::read_to_string(&file).unwrap();
        for name in ["Mutex", "RwLock", "fs::", "TcpStream", "thread::"] {
            assert!(!text.contains(name), "{} must not use `{name}`", file.display());
        }
    }
}

#[test]
fn finds_modules_in_paths_and_in_nested_imports() {
    let text = "use crate::{\n    a::{b, c::D},\n    e,\n};\n/// See [`X`](crate::f::X).\nfn g() { crate::h::i() }";
    assert_eq!(Vec::from_iter(modules_used_in(text)), ["a", "e", "h"]);
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(files_in(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}

/// Gives the first segment of each path that starts with `crate::`. Comments may link to any layer.
fn modules_used_in(text: &str) -> BTreeSet<&str> {
    let mut used = BTreeSet::new();
    for (start, prefix) in text.match_indices("crate::") {
        let line = text[..start].rsplit('\n').next().unwrap();
        if line.contains("//") {
            continue;
        }
        let path = &text[start + prefix.len()..];
        used.insert(first_word(path));
        let mut depth = 0;
        for (index, character) in path.char_indices() {
            match character {
                '{' => depth += 1,
                '}' => depth -= 1,
                _ => {}
            }
            if depth == 0 {
                break;
            }
            if depth == 1 && matches!(character, '{' | ',') {
                used.insert(first_word(path[index + 1..].trim_start()));
            }
        }
    }
    used.remove("");
    used
}

fn first_word(text: &str) -> &str {
    text.split(|character: char| !character.is_alphanumeric() && character != '_').next().unwrap()
}
