//! The folders of `src` form layers: each names only those below it, so there is no import cycle.

use std::path::{Path, PathBuf};

/// From the bottom up.
const LAYERS: &[&str] = &[
    "system",
    "sync",
    "budget",
    "protocol",
    "routing",
    "access",
    "settings",
    "tls",
    "web_keys",
    "client",
    "stats",
    "log",
    "delivery",
    "history",
    "broker",
    "relay",
    "session",
    "commands",
    "server",
    "web",
    "api",
    "cli",
    "internals",
];

/// Holds what stands in for a layer whose Cargo feature is off. Each file belongs to that layer.
const STAND_INS: &str = "disabled";

fn src() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

fn rust_files(path: PathBuf) -> Vec<PathBuf> {
    if path.is_dir() {
        entries(&path).flat_map(rust_files).collect()
    } else {
        Vec::from_iter(path.extension().is_some_and(|extension| extension == "rs").then_some(path))
    }
}

fn is_in_name(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// The first segment of a path, or of each path in a group such as `{a::{b, c}, d}`.
fn first_segments(path: &str) -> Vec<&str> {
    let Some(group) = path.strip_prefix('{') else {
        return path.split(|letter| !is_in_name(letter)).take(1).collect();
    };
    let (mut starts, mut depth) = (vec![0], 0);
    for (at, letter) in group.char_indices() {
        match letter {
            '{' => depth += 1,
            '}' if depth == 0 => break,
            '}' => depth -= 1,
            ',' if depth == 0 => starts.push(at + 1),
            _ => {}
        }
    }
    let members = starts.into_iter().map(|start| group[start..].trim_start());
    members.filter(|member| !member.starts_with('}')).flat_map(first_segments).collect()
}

/// What `source` names in the crate's root, which is `depth` modules above it.
fn names_in_root(source: &str, depth: usize) -> Vec<String> {
    // Documentation may link upwards.
    let lines = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let code = lines.collect::<Vec<_>>().join("\n");
    let after = |prefix: &str| -> Vec<&str> {
        let starts = code.match_indices(prefix).map(|(at, _)| at);
        let whole = starts.filter(|&at| !code[..at].ends_with(is_in_name));
        whole.flat_map(|at| first_segments(&code[at + prefix.len()..])).collect()
    };
    // In an inline module the same `super` stops short of the root, and names no layer.
    let by_super = after(&"super::".repeat(depth)).into_iter().filter(|name| LAYERS.contains(name));
    after("crate::").into_iter().chain(by_super).map(str::to_owned).collect()
}

#[test]
fn imports_are_found_in_every_form() {
    let source = "use crate::{log::{Entry, Log}, sync,\n};\n/// crate::api\n\
                  fn f() { crate::cli::run(super::super::tls::X, super::client, my_crate::web) }";
    assert_eq!(names_in_root(source, 2), ["log", "sync", "cli", "tls"]);
}

#[test]
fn src_holds_the_layers_and_the_two_roots_and_nothing_else() {
    let strays: Vec<_> = entries(&src())
        .filter(|path| {
            let expected = if path.is_dir() { LAYERS } else { &["lib.rs", "main.rs"] };
            let name = path.file_name().unwrap().to_str().unwrap();
            !expected.contains(&name) && name != STAND_INS && !name.starts_with('.')
        })
        .collect();
    assert!(strays.is_empty(), "move these into the folder of their job, or list a new layer: {strays:?}");
}

#[test]
fn each_layer_names_only_those_below_it() {
    let (mut imports, mut faults) = (0, Vec::new());
    for (height, layer) in LAYERS.iter().enumerate() {
        let stand_in = Some(src().join(STAND_INS).join(format!("{layer}.rs"))).filter(|file| file.exists());
        for file in rust_files(src().join(layer)).into_iter().chain(stand_in) {
            let module = file.strip_prefix(src()).unwrap();
            // The loom models are a crate of their own, whose root is in `sync`.
            if module.starts_with("sync/models") {
                continue;
            }
            let depth = module.iter().filter(|&segment| segment != "mod.rs").count();
            for name in names_in_root(&std::fs::read_to_string(&file).unwrap(), depth) {
                imports += 1;
                if !LAYERS[..=height].contains(&name.as_str()) {
                    faults.push(format!("{} names {name}, which is not below {layer}", module.display()));
                }
            }
        }
    }
    assert!(imports > 100, "only {imports} imports were found");
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
