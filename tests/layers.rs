//! These tests keep the layers apart: no import circle within a crate, and no unwanted dependency between
//! crates.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

const WORKSPACE: &str = env!("CARGO_MANIFEST_DIR");
const CRATES: [&str; 9] =
    [".", "cuda", "device-model", "fabric", "hub", "os", "qemu", "rdma-core-shim", "verbs"];
/// This stands for whatever `lib.rs` or `main.rs` itself defines.
const ROOT: &str = "the root";

/// This maps each file's path below `src` to its text.
type Sources = BTreeMap<String, String>;
/// This maps each top-level module to the others that it uses.
type Imports<'a> = BTreeMap<&'a str, BTreeSet<&'a str>>;

fn read_sources(directory: &Path, prefix: &str) -> Sources {
    let mut sources = Sources::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let name = format!("{prefix}{}", path.file_name().unwrap().display());
        if path.is_dir() {
            sources.extend(read_sources(&path, &format!("{name}/")));
        } else if name.ends_with(".rs") {
            sources.insert(name, fs::read_to_string(path).unwrap());
        }
    }
    sources
}

/// Splits code into words and single marks, without colons. It leaves out comment lines and the unit tests at
/// the end of a file, which may use any module.
fn tokens(text: &str) -> Vec<&str> {
    let is_mark = |character: char| !character.is_alphanumeric() && character != '_';
    let lines = text.lines().take_while(|&line| line != "mod tests {");
    let mut tokens = Vec::new();
    for mut rest in lines.map(str::trim).filter(|line| !line.starts_with("//")) {
        while let Some(first) = rest.chars().next() {
            let word = rest.find(is_mark).unwrap_or(rest.len());
            let (token, after) = rest.split_at(word.max(first.len_utf8()));
            tokens.push(token);
            rest = after;
        }
    }
    tokens.retain(|token| !matches!(*token, " " | ":"));
    tokens
}

/// Returns the first name of the path that `tokens` starts with, or of each path in a `{list}`.
fn first_names<'a>(tokens: &[&'a str]) -> Vec<&'a str> {
    if tokens[0] != "{" {
        return vec![tokens[0]];
    }
    let (mut names, mut depth) = (Vec::new(), 0);
    for pair in tokens.windows(2) {
        depth += i32::from(pair[0] == "{") - i32::from(pair[0] == "}");
        if depth == 0 {
            break;
        }
        if depth == 1 && matches!(pair, ["{" | ",", next] if *next != "}") {
            names.push(pair[1]);
        }
    }
    names
}

/// Returns the names that a file takes from its crate's root, through `crate::` or enough of `super::`.
fn names_from_root<'a>(file: &str, tokens: &[&'a str]) -> Vec<&'a str> {
    let supers = vec!["super"; file.trim_end_matches("/mod.rs").split('/').count()];
    let paths = (0..tokens.len()).filter_map(|start| {
        tokens[start..].strip_prefix(&["crate"]).or_else(|| tokens[start..].strip_prefix(&supers[..]))
    });
    // A visibility such as `pub(crate)` is not a path.
    paths.filter(|path| path[0] != ")").flat_map(first_names).collect()
}

fn module_of(file: &str) -> &str {
    match file.split(['/', '.']).next().unwrap() {
        "lib" | "main" => ROOT,
        module => module,
    }
}

fn imports(sources: &Sources) -> Imports<'_> {
    let modules: BTreeSet<&str> = sources.keys().map(|file| module_of(file)).collect();
    let root = tokens(sources.get("lib.rs").unwrap_or_else(|| &sources["main.rs"]));
    // A name that the root imports belongs to the module that it comes from.
    let (uses, definitions): (Vec<_>, Vec<_>) =
        root.split(|&token| token == ";").partition(|statement| statement.contains(&"use"));
    let owner = |name: &str| {
        let imported = || {
            let statement = uses.iter().find(|statement| statement.contains(&name))?;
            statement.iter().find_map(|token| modules.get(token))
        };
        modules.get(name).or_else(imported).copied()
    };
    let mut imports = Imports::new();
    for (file, text) in sources {
        let module = module_of(file);
        let used: Vec<&str> = if module == ROOT {
            let code = definitions.iter().filter(|statement| !statement.contains(&"mod"));
            let is_name = |token: &&&str| token.starts_with(char::is_alphabetic);
            code.flat_map(|statement| statement.iter().filter(is_name))
                .filter_map(|name| owner(name))
                .collect()
        } else {
            names_from_root(file, &tokens(text)).into_iter().map(|name| owner(name).unwrap_or(ROOT)).collect()
        };
        imports.entry(module).or_default().extend(used.into_iter().filter(|&other| other != module));
    }
    imports
}

/// Returns a chain of imports that continues `path` and comes back to a module on it.
fn circle_from<'a>(imports: &Imports<'a>, path: &[&'a str]) -> Option<Vec<&'a str>> {
    let (last, earlier) = path.split_last()?;
    if let Some(start) = earlier.iter().position(|module| module == last) {
        return Some(path[start..].to_vec());
    }
    imports[last].iter().find_map(|&next| circle_from(imports, &[path, &[next]].concat()))
}

fn find_circle(sources: &Sources) -> Option<String> {
    let imports = imports(sources);
    imports.keys().find_map(|&module| circle_from(&imports, &[module])).map(|circle| circle.join(" -> "))
}

#[test]
fn no_crate_has_an_import_circle() {
    let circles = CRATES.iter().filter_map(|folder| {
        let sources = read_sources(&Path::new(WORKSPACE).join(folder).join("src"), "");
        Some(format!("{folder}/src: {}", find_circle(&sources)?))
    });
    assert_eq!(circles.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn a_circle_is_found_however_it_is_written() {
    let with = |file: &str, text: &str| {
        let files = [
            ("lib.rs", "mod a; mod b; mod c; pub use a::{A, Alias}; struct Root(A);"),
            ("a.rs", "use crate::b::B;"),
            ("b/mod.rs", "pub(crate) struct B;"),
            ("c.rs", ""),
            (file, text),
        ];
        find_circle(&files.into_iter().map(|(file, text)| (file.into(), text.into())).collect())
    };
    for (file, text) in [
        ("b/mod.rs", "fn f() { crate::a::f() }"),
        ("b/mod.rs", "use crate::{\n    c::{X, Y},\n    a,\n};"),
        ("b/mod.rs", "use crate::Alias;"),
        ("b/mod.rs", "use super::a;"),
        ("b/inner.rs", "use super::super::a;"),
    ] {
        assert_eq!(with(file, text).as_deref(), Some("a -> b -> a"), "{text}");
    }
    assert_eq!(with("b/mod.rs", "use crate::Root;").as_deref(), Some("a -> b -> the root -> a"));
    assert_eq!(with("b/inner.rs", "use super::a;\nuse crate::c::{X, a};\n// See crate::a."), None);
}

/// Returns the crates that are linked into `package` when it is built alone, with `package` itself first.
fn linked_into(package: &str) -> Vec<String> {
    let output = Command::new(env!("CARGO"))
        .args(["tree", "--frozen", "--edges", "normal", "--prefix", "none", "--package", package])
        .current_dir(WORKSPACE)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let tree = String::from_utf8(output.stdout).unwrap();
    let crates: Vec<String> = tree.lines().filter_map(|line| Some(line.split_once(' ')?.0.into())).collect();
    assert_eq!(crates[0], package);
    crates
}

#[track_caller]
fn assert_lacks(package: &str, is_unwanted: impl Fn(&str) -> bool) {
    let unwanted = linked_into(package).into_iter().skip(1).find(|name| is_unwanted(name));
    assert_eq!(unwanted, None, "a dependency of {package}");
}

#[test]
fn the_preloaded_libraries_carry_nothing_of_the_hub() {
    let of_the_hub = ["softefa-hub", "snow", "ring", "io-uring"];
    for library in ["softefa-rdma-core-shim", "softefa-cuda"] {
        assert_lacks(library, |name| of_the_hub.contains(&name));
    }
}

#[test]
fn the_command_does_not_link_the_verbs() {
    assert_lacks("softefa", |name| name == "softefa-verbs");
}

#[test]
fn the_os_crate_depends_on_no_crate_of_ours() {
    assert_lacks("softefa-os", |name| name.starts_with("softefa"));
}
